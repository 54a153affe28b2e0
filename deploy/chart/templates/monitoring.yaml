{{- define "drover.monitoringMetadata" -}}
{{ include "drover.metadata" . }}
{{- with (first .).Values.monitoring.labels }}
  {{- toYaml . | nindent 2 }}
{{- end }}
{{- end }}

{{- if .Values.monitoring.prometheusOperator }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  {{- include "drover.monitoringMetadata" (list . "controllers") | nindent 2 }}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: drover, app.kubernetes.io/instance: {{ .Release.Name }}}
  podMetricsEndpoints: [{port: admin}]
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "drover.monitoringMetadata" (list . "alerts") | nindent 2 }}
spec:
  {{- .Files.Get "files/alerts.yaml" | nindent 2 }}
{{- end }}

{{- if .Values.monitoring.grafanaDashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "drover.monitoringMetadata" (list . "dashboard") | nindent 2 }}
    grafana_dashboard: "1"
data:
  drover.json: {{ .Files.Get "files/dashboard.json" | quote }}
{{- end }}
