{{- define "drover.rules.view" -}}
- {apiGroups: [kvm.c5c3.io], resources: [hypervisors, evictions, migrations, applications], verbs: [get, list, watch]}
- {apiGroups: [vitistack.io], resources: [{{ include "drover.vitistackKinds" . }}, machineclasses, machineproviders], verbs: [get, list, watch]}
- {apiGroups: [nourspeed.io], resources: [xkvms], verbs: [get, list, watch]}
- {apiGroups: [libvirt.nourspeed.io], resources: [domains, volumes, pools], verbs: [get, list, watch]}
- {apiGroups: [ovs.c5c3.io], resources: [ovsnodes], verbs: [get, list, watch]}
- {apiGroups: [openstack.k-orc.cloud], resources: [{{ include "drover.keystoneKinds" . }}], verbs: [get, list, watch]}
- {apiGroups: [ceph.c5c3.io], resources: [remotearbiters, remoteclusters], verbs: [get, list, watch]}
{{- end }}

{{- define "drover.rules.tenant" -}}
{{- $verbs := "verbs: [get, list, watch, create, update, patch, delete]" -}}
- {apiGroups: [openstack.k-orc.cloud], resources: [{{ include "drover.keystoneKinds" . }}], {{ $verbs }}}
- {apiGroups: [ceph.c5c3.io], resources: [remotearbiters, remoteclusters], {{ $verbs }}}
- {apiGroups: [vitistack.io], resources: [{{ include "drover.vitistackKinds" . }}, machineproviders], {{ $verbs }}}
- {apiGroups: [kvm.c5c3.io], resources: [applications], {{ $verbs }}}
- {apiGroups: [nourspeed.io], resources: [xkvms], {{ $verbs }}}
- {apiGroups: [libvirt.nourspeed.io], resources: [domains, volumes, pools], verbs: [get, list, watch]}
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
  - {apiGroups: [vitistack.io], resources: [machineclasses], verbs: [create, update, patch, delete]}
  {{- include "drover.rules.tenant" . | nindent 2 }}
---
# For a RoleBinding in a tenant's namespace. It reaches a host only through a provider that allows the namespace.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ include "drover.clusterName" (list . "tenant") }}
rules:
  {{- include "drover.rules.tenant" . | nindent 2 }}
