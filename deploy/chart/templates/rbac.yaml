{{- define "drover.rules.hypervisor.cluster" }}
- {apiGroups: [""], resources: [nodes], verbs: [list, watch]}
- {apiGroups: [kvm.c5c3.io], resources: [hypervisors], verbs: [list, watch, create]}
- {apiGroups: [kvm.c5c3.io], resources: [hypervisors/status], verbs: [patch]}
- {apiGroups: [kvm.c5c3.io], resources: [evictions], verbs: [list, watch, create, delete]}
- {apiGroups: [authentication.k8s.io], resources: [tokenreviews], verbs: [create]}
{{- end }}

{{- define "drover.rules.hypervisor.namespace" }}
- {apiGroups: [""], resources: [secrets], verbs: [create]}
- {apiGroups: [""], resources: [secrets], resourceNames: [{{ .Values.enrolment.caSecret }}], verbs: [get]}
- {apiGroups: [""], resources: [configmaps], resourceNames: [{{ .Values.enrolment.caSecret }}], verbs: [create, patch]}
{{- end }}

{{- define "drover.rules.ovs" }}
- {apiGroups: [ovs.c5c3.io], resources: [ovsnodes], verbs: [list, watch, create]}
- {apiGroups: [ovs.c5c3.io], resources: [ovsnodes/status], verbs: [patch]}
{{- end }}

{{- define "drover.rules.eviction.cluster" }}
- {apiGroups: [kvm.c5c3.io], resources: [hypervisors], verbs: [list, watch]}
- {apiGroups: [kvm.c5c3.io], resources: [evictions], verbs: [list, watch, patch]}
- {apiGroups: [kvm.c5c3.io], resources: [migrations], verbs: [list, watch, create, patch, delete]}
- {apiGroups: [kvm.c5c3.io], resources: [evictions/status, migrations/status], verbs: [patch]}
{{- end }}

{{- define "drover.rules.eviction.namespace" }}
- {apiGroups: [""], resources: [configmaps], resourceNames: [drover-eviction-config], verbs: [list, watch]}
{{- end }}

{{- range $name, $_ := .Values.controllers }}
{{- $values := include "drover.controller" (list $ $name) | fromYaml }}
{{- if $values.enabled }}
{{- $component := printf "%s-controller" $name }}
{{- $events := "\n- {apiGroups: [events.k8s.io], resources: [events], verbs: [create]}" }}
{{- $lease := print "\n- {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create]}"
  "\n- {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [get, update], resourceNames: [" (include "drover.clusterName" (list $ $component)) "]}" }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "drover.metadata" (list $ $component) | nindent 2 }}
{{ include "drover.grant" (list $ $component "" (print (include (printf "drover.rules.%s.cluster" $name) $) $events) $component) }}
{{ include "drover.grant" (list $ $component $.Release.Namespace (print (include (printf "drover.rules.%s.namespace" $name) $) $lease) $component) }}
{{- if eq $name "hypervisor" }}
{{ include "drover.grant" (list $ $component ($values.ovsNamespace | default $.Release.Namespace) (include "drover.rules.ovs" $) "ovs-nodes") }}
{{- end }}
{{- end }}
{{- end }}
