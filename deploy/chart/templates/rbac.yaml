{{- define "drover.rules.hypervisor.cluster" }}
- {apiGroups: [""], resources: [nodes], verbs: [list, watch{{ if .Values.openstack.secret }}, patch{{ end }}]}
- {apiGroups: [kvm.c5c3.io], resources: [hypervisors], verbs: [list, watch, create]}
- {apiGroups: [kvm.c5c3.io], resources: [hypervisors/status], verbs: [patch]}
- {apiGroups: [kvm.c5c3.io], resources: [evictions], verbs: [list, watch, create, delete]}
- {apiGroups: [authentication.k8s.io], resources: [tokenreviews], verbs: [create]}
{{- end }}

{{- define "drover.rules.hypervisor.namespace" }}
- {apiGroups: [""], resources: [secrets], verbs: [list, watch, create]}
- {apiGroups: [cert-manager.io], resources: [certificates], verbs: [get, create, patch, delete]}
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

{{- define "drover.rules.machine.cluster" }}
- {apiGroups: [kvm.c5c3.io], resources: [hypervisors, migrations, applications], verbs: [list, watch]}
- {apiGroups: [kvm.c5c3.io], resources: [applications/status], verbs: [patch]}
- {apiGroups: [kvm.c5c3.io], resources: [applications/finalizers], verbs: [update]}
- {apiGroups: [nourspeed.io], resources: [xkvms], verbs: [list, watch]}
- {apiGroups: [nourspeed.io], resources: [xkvms/status], verbs: [patch]}
- {apiGroups: [nourspeed.io], resources: [xkvms/finalizers], verbs: [update]}
- {apiGroups: [vitistack.io], resources: [machines], verbs: [list, watch, create, update, patch, delete]}
- {apiGroups: [vitistack.io], resources: [machineproviders, networkconfigurations], verbs: [list, watch, patch]}
- {apiGroups: [vitistack.io], resources: [kubevirtconfigs, machineclasses, networknamespaces, proxmoxconfigs], verbs: [list, watch]}
- {apiGroups: [vitistack.io], resources: [machines/status, machineclasses/status, machineproviders/status, networkconfigurations/status, networknamespaces/status, kubevirtconfigs/status, proxmoxconfigs/status], verbs: [patch]}
- {apiGroups: [libvirt.nourspeed.io], resources: [domains, volumes, pools], verbs: [list, watch, create, update, delete]}
- {apiGroups: [libvirt.nourspeed.io], resources: [domains], verbs: [patch]}
- {apiGroups: [libvirt.nourspeed.io], resources: [domains/status, volumes/status, pools/status], verbs: [patch]}
- {apiGroups: [""], resources: [namespaces], verbs: [list, watch]}
- {apiGroups: [""], resources: [secrets], verbs: [get, list, watch]}
{{- if .Values.controllers.machine.localKubevirt }}
- {apiGroups: [kubevirt.io], resources: [virtualmachines], verbs: [get, list, watch, create, patch, delete]}
- {apiGroups: [kubevirt.io], resources: [virtualmachineinstances], verbs: [get]}
- {apiGroups: [""], resources: [persistentvolumeclaims], verbs: [get, patch]}
# Whoever applies an object with an owner must be allowed to delete it.
- {apiGroups: [""], resources: [secrets], verbs: [create, patch, delete]}
- {apiGroups: [networking.k8s.io], resources: [networkpolicies], verbs: [create, patch, delete]}
{{- end }}
{{- end }}

{{- define "drover.rules.cluster.cluster" }}
- {apiGroups: [vitistack.io], resources: [machines, kubernetesclusters], verbs: [list, watch, create, update, patch, delete]}
- {apiGroups: [vitistack.io], resources: [etcdbackups, networkconfigurations, networknamespaces], verbs: [list, watch, create, update, delete]}
- {apiGroups: [vitistack.io], resources: [controlplanevirtualsharedips], verbs: [list, watch, create, update]}
- {apiGroups: [vitistack.io], resources: [vitistacks], verbs: [list, watch, patch]}
- {apiGroups: [vitistack.io], resources: [kubernetesproviders, machineclasses], verbs: [list, watch]}
- {apiGroups: [vitistack.io], resources: [etcdbackups/status, controlplanevirtualsharedips/status, kubernetesclusters/status, kubernetesproviders/status, vitistacks/status], verbs: [patch]}
- {apiGroups: [vitistack.io], resources: [kubernetesclusters/finalizers, vitistacks/finalizers], verbs: [update]}
- {apiGroups: [""], resources: [services], verbs: [list, watch, create, patch]}
# Whoever sets an owner on an object that exists must be allowed to delete it.
- {apiGroups: [discovery.k8s.io], resources: [endpointslices], verbs: [list, watch, create, patch, delete]}
- {apiGroups: [""], resources: [secrets], verbs: [get, list, watch, create, patch]}
- {apiGroups: [""], resources: [configmaps], verbs: [get]}
- {apiGroups: [""], resources: [configmaps], resourceNames: [drover-cluster-config], verbs: [list, watch]}
- {apiGroups: [""], resources: [namespaces], verbs: [list, watch]}
{{- end }}

{{- define "drover.rules.keystone.watched" }}
- {apiGroups: [openstack.k-orc.cloud], resources: [{{ include "drover.keystoneKinds" . }}], verbs: [get, list, watch, patch]}
- {apiGroups: [openstack.k-orc.cloud], resources: [{{ include "drover.keystoneKinds" . | replace "," "/status," }}/status], verbs: [patch]}
- {apiGroups: [""], resources: [secrets], verbs: [get, list, watch, create, patch, delete]}
{{- end }}

{{- define "drover.rules.arbiter.watched" }}
- {apiGroups: [ceph.c5c3.io], resources: [remotearbiters], verbs: [list, watch, patch]}
- {apiGroups: [ceph.c5c3.io], resources: [remoteclusters], verbs: [list, watch, create, patch]}
- {apiGroups: [ceph.c5c3.io], resources: [remotearbiters/status, remoteclusters/status], verbs: [patch]}
- {apiGroups: [ceph.rook.io], resources: [cephclusters], verbs: [list, watch, patch]}
- {apiGroups: [apps], resources: [deployments], verbs: [list, watch]}
- {apiGroups: [""], resources: [configmaps], resourceNames: [rook-config-override], verbs: [list, watch]}
- {apiGroups: [""], resources: [secrets], verbs: [get, list, watch, patch]}
{{- end }}

{{- range $name, $_ := .Values.controllers }}
{{- $values := include "drover.controller" (list $ $name) | fromYaml }}
{{- if $values.enabled }}
{{- $component := printf "%s-controller" $name }}
{{- $events := "\n- {apiGroups: [events.k8s.io], resources: [events], verbs: [create]}" }}
{{- $leaseName := list "drover" $component $.Values.instance $values.watchNamespace | compact | join "-" | lower | replace "_" "-" }}
{{- $lease := print "\n- {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create]}"
  "\n- {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [get, update], resourceNames: [" $leaseName "]}" }}
{{- $settings := print "\n- {apiGroups: [\"\"], resources: [configmaps], resourceNames: [drover-" $name "-config], verbs: [list, watch]}" }}
{{- if not (hasKey $values "settings") }}{{ $settings = "" }}{{ end }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "drover.metadata" (list $ $component) | nindent 2 }}
{{- if hasKey $values "watchNamespace" }}
{{- $watched := print (include (printf "drover.rules.%s.watched" $name) $) $settings $events }}
{{- if not $values.watchNamespace }}
{{- $watched = print $watched "\n- {apiGroups: [\"\"], resources: [namespaces], verbs: [list, watch]}" }}
{{- end }}
{{ include "drover.grant" (list $ $component $values.watchNamespace $watched (print $component "-objects")) }}
{{ include "drover.grant" (list $ $component $.Release.Namespace (print $lease $settings $events) $component) }}
{{- else }}
{{ include "drover.grant" (list $ $component "" (print (include (printf "drover.rules.%s.cluster" $name) $) $events) $component) }}
{{- $own := ternary (include "drover.rules.hypervisor.namespace" $) "" (eq $name "hypervisor") }}
{{ include "drover.grant" (list $ $component $.Release.Namespace (print $own $lease $settings) $component) }}
{{- end }}
{{- if eq $name "hypervisor" }}
{{ include "drover.grant" (list $ $component ($values.ovsNamespace | default $.Release.Namespace) (include "drover.rules.ovs" $) "ovs-nodes") }}
{{ include "drover.grant" (list $ $component "kube-node-lease" "- {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [get]}" "node-leases") }}
{{- end }}
{{- end }}
{{- end }}
