{{- define "drover.rules.view" -}}
- {apiGroups: [kvm.c5c3.io], resources: [hypervisors, evictions, migrations], verbs: [get, list, watch]}
- {apiGroups: [ovs.c5c3.io], resources: [ovsnodes], verbs: [get, list, watch]}
{{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ include "drover.clusterName" (list . "view") }}
rules:
  {{- include "drover.rules.view" . | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ include "drover.clusterName" (list . "operator") }}
rules:
  {{- include "drover.rules.view" . | nindent 2 }}
  - {apiGroups: [kvm.c5c3.io], resources: [hypervisors, evictions, migrations], verbs: [create, update, patch, delete]}
---
# For a RoleBinding in a tenant's namespace. It collects the roles that carry this label, and never reaches a host.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ include "drover.clusterName" (list . "tenant") }}
aggregationRule:
  clusterRoleSelectors: [{matchLabels: {c5c3.io/aggregate-to-tenant: "true"}}]
