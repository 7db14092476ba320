{{- if .Values.networkPolicy.enabled }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
{{ include "normd.metadata" . }}
spec:
  podSelector:
    matchLabels: {{- include "normd.selector" . | nindent 6 }}
  # normd opens no connection of its own, and a node's probes are always let in.
  policyTypes: [Ingress, Egress]
  ingress:
    - from: {{ toJson .Values.networkPolicy.callers }}
      ports: [{port: grpc}]
    - from: {{ toJson .Values.networkPolicy.scrapers }}
      ports: [{port: metrics}]
{{- end }}
