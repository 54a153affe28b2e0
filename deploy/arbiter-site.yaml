# For the remote cluster: a namespace for arbiters, and an account with just the rights that Drover uses there.
apiVersion: v1
kind: Namespace
metadata:
  name: external-arbiter
  labels: {pod-security.kubernetes.io/enforce: restricted}
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: drover-arbiter, namespace: external-arbiter}
---
apiVersion: v1
kind: Secret
type: kubernetes.io/service-account-token
metadata:
  name: drover-arbiter-token
  namespace: external-arbiter
  annotations: {kubernetes.io/service-account.name: drover-arbiter}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: drover-arbiter, namespace: external-arbiter}
rules:
  - {apiGroups: [apps], resources: [deployments], verbs: [list, watch, create, patch, delete]}
  - {apiGroups: [""], resources: [services, secrets, configmaps], verbs: [list, watch, create, patch, delete]}
  - {apiGroups: [""], resources: [pods], verbs: [list, watch]}
  - {apiGroups: [""], resources: [pods/exec], verbs: [get, create]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: drover-arbiter, namespace: external-arbiter}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: drover-arbiter}
subjects: [{kind: ServiceAccount, name: drover-arbiter, namespace: external-arbiter}]
