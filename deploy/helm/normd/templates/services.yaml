apiVersion: v1
kind: Service
{{ include "normd.metadata" . }}
spec:
  # A handle lives in one replica, so a caller that reconnects must come back to it.
  sessionAffinity: {{ .Values.service.sessionAffinity }}
  {{- if eq .Values.service.sessionAffinity "ClientIP" }}
  sessionAffinityConfig:
    clientIP: {timeoutSeconds: 86400}
  {{- end }}
  selector: {{- include "normd.selector" . | nindent 4 }}
  ports:
    - {name: grpc, port: {{ .Values.service.port }}, targetPort: grpc}
---
# Gives clients every pod's address, so that they can balance call by call.
apiVersion: v1
kind: Service
metadata:
  name: {{ include "normd.name" . }}-headless
  labels: {{- include "normd.labels" . | nindent 4 }}
spec:
  clusterIP: None
  selector: {{- include "normd.selector" . | nindent 4 }}
  ports:
    - {name: grpc, port: 50051, targetPort: grpc}
    - {name: metrics, port: 9464, targetPort: metrics}
