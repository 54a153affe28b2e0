{{/* Takes (list $ COMPONENT). */}}
{{- define "drover.selector" -}}
app.kubernetes.io/name: drover
app.kubernetes.io/instance: {{ (first .).Release.Name }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{/* The metadata of a namespaced object. Takes (list $ COMPONENT). */}}
{{- define "drover.metadata" -}}
name: drover-{{ last . }}
namespace: {{ (first .).Release.Namespace }}
labels:
  {{- include "drover.selector" . | nindent 2 }}
{{- end }}

{{/* A cluster-scoped name, which two installations must not share. Takes (list $ NAME). */}}
{{- define "drover.clusterName" -}}
{{ list "drover" (last .) (first .).Values.instance | compact | join "-" }}
{{- end }}

{{/* Takes (list $ PROGRAM). */}}
{{- define "drover.image" -}}
{{- $image := (first .).Values.image -}}
image: {{ $image.repository }}/{{ last . }}:{{ $image.tag | default (first .).Chart.AppVersion }}
imagePullPolicy: {{ $image.pullPolicy }}
{{- end }}

{{/* A controller's values, with the defaults filled in. Takes (list $ NAME). */}}
{{- define "drover.controller" -}}
{{ mergeOverwrite (deepCopy (first .).Values.controllerDefaults) (get (first .).Values.controllers (last .)) | toYaml }}
{{- end }}

{{/* Not empty if the hypervisor controller is there to enrol with. */}}
{{- define "drover.enrols" -}}
{{ if (include "drover.controller" (list . "hypervisor") | fromYaml).enabled }}yes{{ end }}
{{- end }}

{{- define "drover.enrolArgs" -}}
- --tls-ca=/run/drover-token/ca.crt
- --enrol={{ .Values.enrolment.clusterIP | default (printf "drover-enrolment.%s.svc" .Release.Namespace) }}:16511
{{- end }}

{{- define "drover.fileArgs" -}}
- --tls-ca=/run/drover-token/ca.crt
- --tls-cert=/run/drover-token/tls.crt
- --tls-key=/run/drover-token/tls.key
{{- end }}

{{/* The token's audience makes it useless against Kubernetes. */}}
{{- define "drover.enrolVolume" -}}
projected:
  sources:
    - serviceAccountToken: {audience: drover, expirationSeconds: 3600, path: token}
    - configMap: {name: {{ .Values.enrolment.caSecret }}}
{{- end }}

{{/* A role and its binding to a controller. Takes (list $ COMPONENT NAMESPACE RULES NAME); no namespace is cluster-wide. */}}
{{- define "drover.grant" -}}
{{- $root := index . 0 }}{{ $component := index . 1 }}{{ $namespace := index . 2 }}
{{- $kind := ternary "ClusterRole" "Role" (empty $namespace) }}
{{- $name := include "drover.clusterName" (list $root (index . 4)) }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}
metadata: {name: {{ $name }}{{ with $namespace }}, namespace: {{ . }}{{ end }}}
rules:
  {{- index . 3 | trim | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata: {name: {{ $name }}{{ with $namespace }}, namespace: {{ . }}{{ end }}}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ $kind }}, name: {{ $name }}}
subjects: [{kind: ServiceAccount, name: drover-{{ $component }}, namespace: {{ $root.Release.Namespace }}}]
{{- end }}

{{- define "drover.keystoneKinds" -}}
applicationcredentials, domains, endpoints, groups, projects, regions, roleassignments, roles, services, users
{{- end }}

{{- define "drover.vitistackKinds" -}}
controlplanevirtualsharedips, etcdbackups, kubernetesclusters, kubernetesproviders, kubevirtconfigs, machines, networkconfigurations, networknamespaces, proxmoxconfigs, vitistacks
{{- end }}
