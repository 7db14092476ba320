{{- if and .Values.tls.mutual (not .Values.tls.secretName) }}
{{- fail "tls.mutual needs tls.secretName" }}
{{- end }}
apiVersion: apps/v1
kind: Deployment
{{ include "normd.metadata" . }}
spec:
  {{- if not .Values.autoscaling.enabled }}
  replicas: {{ .Values.replicas }}
  {{- end }}
  strategy:
    # A surge would wait forever on a cluster with no spare GPU.
    rollingUpdate: {maxSurge: 1, maxUnavailable: 1}
  selector:
    matchLabels: {{- include "normd.selector" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "normd.labels" . | nindent 8 }}
      annotations: {{ toJson .Values.podAnnotations }}
    spec:
      automountServiceAccountToken: false
      # They would set NORMD_* variables.
      enableServiceLinks: false
      terminationGracePeriodSeconds: {{ add .Values.drain.delaySeconds .Values.drain.timeoutSeconds 5 }}
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        fsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
      {{- with .Values.runtimeClassName }}
      runtimeClassName: {{ quote . }}
      {{- end }}
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      affinity: {{ toJson .Values.affinity }}
      tolerations: {{ toJson .Values.tolerations }}
      containers:
        - name: normd
          image: "{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}"
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          command: [normd]
          args:
            - --listen=[::]:50051
            - --health-listen=[::]:50052
            - --metrics-listen=[::]:9464
            - --device={{ .Values.device }}
            - --log-format=json
            - --identity-share={{ .Values.identityShare }}
            - --drain-delay={{ .Values.drain.delaySeconds }}
            - --drain-timeout={{ .Values.drain.timeoutSeconds }}
            - --max-connection-age={{ .Values.maxConnectionAgeSeconds }}
            {{- if .Values.tls.secretName }}
            - --tls-cert=/etc/normd/tls/tls.crt
            - --tls-key=/etc/normd/tls/tls.key
            {{- end }}
            {{- if .Values.tls.mutual }}
            - --tls-client-ca=/etc/normd/tls/ca.crt
            {{- end }}
            {{- if .Values.tokens.secretName }}
            - --token-file=/etc/normd/tokens/tokens
            {{- end }}
            {{- range $name, $value := .Values.flags }}
            {{- /* toJson keeps a large number from turning into 1e+06. */}}
            - {{ printf "--%s=%s" $name (toJson $value | trimAll "\"") | quote }}
            {{- end }}
          env: {{ toJson .Values.env }}
          ports:
            - {name: grpc, containerPort: 50051}
            - {name: health, containerPort: 50052}
            - {name: metrics, containerPort: 9464}
          startupProbe:
            grpc: {port: 50052, service: readiness}
            periodSeconds: 2
            failureThreshold: 90
          readinessProbe:
            grpc: {port: 50052, service: readiness}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 2
          livenessProbe:
            grpc: {port: 50052, service: liveness}
            timeoutSeconds: 5
          {{- $resources := deepCopy .Values.resources }}
          {{- if and (eq .Values.device "cpu") $resources.limits }}
          {{- $_ := unset $resources.limits "nvidia.com/gpu" }}
          {{- end }}
          resources: {{ toJson $resources }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            {{- range $name := list "tls" "tokens" }}
            {{- if (get $.Values $name).secretName }}
            - {name: {{ $name }}, mountPath: /etc/normd/{{ $name }}, readOnly: true}
            {{- end }}
            {{- end }}
      volumes:
        {{- range $name := list "tls" "tokens" }}
        {{- with (get $.Values $name).secretName }}
        - name: {{ $name }}
          secret: {secretName: {{ quote . }}, defaultMode: 288}
        {{- end }}
        {{- end }}
