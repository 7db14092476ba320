apiVersion: v1
kind: Service
{{ include "normd.metadata" . }}
spec:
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
