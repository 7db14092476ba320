{{- define "normd.name" -}}
{{- $name := contains "normd" .Release.Name | ternary .Release.Name (printf "%s-normd" .Release.Name) -}}
{{- $name | trunc 54 | trimSuffix "-" -}}
{{- end }}

{{- define "normd.selector" -}}
app.kubernetes.io/name: normd
app.kubernetes.io/instance: {{ .Release.Name }}
{{- end }}

{{- define "normd.labels" -}}
{{ include "normd.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{- define "normd.metadata" -}}
metadata:
  name: {{ include "normd.name" . }}
  labels: {{- include "normd.labels" . | nindent 4 }}
{{- end }}
