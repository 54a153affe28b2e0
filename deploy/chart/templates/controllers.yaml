{{- range $name, $_ := .Values.controllers }}
{{- $values := include "drover.controller" (list $ $name) | fromYaml }}
{{- if $values.enabled }}
{{- $component := printf "%s-controller" $name }}
{{- $this := list $ $component }}
{{- $isAuthority := eq $name "hypervisor" }}
{{- $enrols := has $name (list "eviction" "machine") }}
{{- $clouds := and (has $name (list "hypervisor" "eviction")) $.Values.openstack.secret }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "drover.metadata" $this | nindent 2 }}
spec:
  replicas: {{ $values.replicas }}
  selector:
    matchLabels:
      {{- include "drover.selector" $this | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "drover.selector" $this | nindent 8 }}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "8080"}
    spec:
      serviceAccountName: drover-{{ $component }}
      imagePullSecrets: {{ toJson $.Values.image.pullSecrets }}
      priorityClassName: {{ quote $values.priorityClassName }}
      nodeSelector: {{ toJson $values.nodeSelector }}
      tolerations: {{ toJson $values.tolerations }}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              {{- include "drover.selector" $this | nindent 14 }}
      securityContext: {runAsNonRoot: true, runAsUser: 65532, runAsGroup: 65532, fsGroup: 65532, seccompProfile: {type: RuntimeDefault}}
      containers:
        - name: controller
          {{- include "drover.image" $this | nindent 10 }}
          args:
            - --log-format={{ $.Values.logFormat }}
            {{- with $.Values.instance }}
            - --controller-instance={{ . }}
            {{- end }}
            {{- if $isAuthority }}
            - --node-selector={{ $.Values.agent.nodeLabel }}
            - --agent-port={{ $.Values.agent.port }}
            - --ovs-namespace={{ $values.ovsNamespace | default $.Release.Namespace }}
            - --ca-secret={{ $.Values.enrolment.caSecret }}
            - --certificate-lifetime={{ $.Values.enrolment.certificateLifetime }}
            {{- else if $values.watchNamespace }}
            - --watch-namespace={{ $values.watchNamespace }}
            {{- else if $enrols }}
            {{- include (ternary "drover.enrolArgs" "drover.fileArgs" (empty $.Values.enrolment.clientSecret)) $ | nindent 12 }}
            {{- end }}
            {{- range $values.providerNamespaces }}
            - --provider-namespace={{ . }}
            {{- end }}
            {{- range $values.sharedIPRanges }}
            - --shared-ip-range={{ . }}
            {{- end }}
            {{- range $values.memberRanges }}
            - --member-range={{ . }}
            {{- end }}
            {{- if $values.backupClaim }}
            - --backup-root=/backups
            {{- end }}
            {{- if $clouds }}
            - --openstack-clouds=/run/openstack/clouds.yaml
            - {{ print "--openstack-cloud=" $.Values.openstack.cloud | quote }}
            {{- with $.Values.openstack.caKey }}
            - --openstack-ca=/run/openstack/{{ . }}
            {{- end }}
            {{- end }}
            {{- range $values.extraArgs }}
            - {{ quote . }}
            {{- end }}
          env:
            - {name: POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
            - {name: POD_NAMESPACE, valueFrom: {fieldRef: {fieldPath: metadata.namespace}}}
          ports:
            - {name: admin, containerPort: 8080}
            {{- if $isAuthority }}
            - {name: enrolment, containerPort: 16511}
            {{- end }}
          livenessProbe: {httpGet: {path: /healthz, port: admin}, timeoutSeconds: 5}
          readinessProbe: {httpGet: {path: /readyz, port: admin}, timeoutSeconds: 5, periodSeconds: 2}
          resources: {{ toJson $values.resources }}
          securityContext: {allowPrivilegeEscalation: false, readOnlyRootFilesystem: true, capabilities: {drop: [ALL]}}
      {{- with $values.backupClaim }}
          volumeMounts: [{name: backups, mountPath: /backups}]
      volumes: [{name: backups, persistentVolumeClaim: {claimName: {{ quote . }}}}]
      {{- end }}
      {{- if or $enrols $clouds }}
          volumeMounts:
            {{- if $enrols }}
            - {name: identity, mountPath: /run/drover-token, readOnly: true}
            {{- end }}
            {{- if $clouds }}
            - {name: openstack, mountPath: /run/openstack, readOnly: true}
            {{- end }}
      volumes:
      {{- end }}
      {{- if $clouds }}
        - {name: openstack, secret: {secretName: {{ quote $clouds }}}}
      {{- end }}
      {{- if $enrols }}
        - name: identity
          {{- if $.Values.enrolment.clientSecret }}
          secret: {secretName: {{ $.Values.enrolment.clientSecret }}}
          {{- else if include "drover.enrols" $ }}
          {{- include "drover.enrolVolume" $ | nindent 10 }}
          {{- else }}
          {{- fail "with the hypervisor controller off, set enrolment.clientSecret" }}
          {{- end }}
      {{- end }}
{{- with $values.settings }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "drover.metadata" (list $ (printf "%s-config" $name)) | nindent 2 }}
data:
  default: {{ toYaml . | quote }}
{{- end }}
{{- if $isAuthority }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "drover.metadata" (list $ "enrolment") | nindent 2 }}
spec:
  {{- with $.Values.enrolment.clusterIP }}
  clusterIP: {{ . }}
  {{- end }}
  selector:
    {{- include "drover.selector" $this | nindent 4 }}
  ports: [{name: enrolment, port: 16511, targetPort: enrolment}]
{{- end }}
{{- end }}
{{- end }}
