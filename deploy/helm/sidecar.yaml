# normd beside an application in one pod. Calls go by a Unix socket, and tensors by shared
# memory. The application here is normctl; put your own image in its place.
apiVersion: v1
kind: Pod
metadata:
  name: normd-sidecar
spec:
  restartPolicy: Never
  automountServiceAccountToken: false
  securityContext:
    runAsNonRoot: true
    runAsUser: 65532
    runAsGroup: 65532
    fsGroup: 65532
    seccompProfile: {type: RuntimeDefault}
  initContainers:
    # From Kubernetes 1.29, this starts before the application and stops after it.
    - name: normd
      image: normd:0.2.0
      restartPolicy: Always
      command: [normd]
      args:
        - --listen=unix:/run/normd/normd.sock
        - --health-listen=[::]:50052
        - --metrics-listen=[::]:9464
        - --device=cuda:0
        - --allow-shared-memory=/dev/shm/normd-
        # These keep the server's memory under the limit below. docs/limits.md has the sum.
        - --max-region-bytes=2GiB
        - --max-message-bytes=34MiB
        - --max-queued-bytes=512MiB
        - --max-inflight-bytes=1GiB
        - --arrival-slots=8
        - --max-waiting-calls=256
        - --max-streams=64
        - --max-connections=256
      startupProbe:
        grpc: {port: 50052, service: readiness}
        periodSeconds: 2
        failureThreshold: 90
      livenessProbe:
        grpc: {port: 50052, service: liveness}
      resources:
        limits: {memory: 8Gi, nvidia.com/gpu: 1}
      securityContext: &restricted
        allowPrivilegeEscalation: false
        readOnlyRootFilesystem: true
        capabilities: {drop: [ALL]}
      volumeMounts: &shared
        - {name: socket, mountPath: /run/normd}
        - {name: memory, mountPath: /dev/shm}
  containers:
    - name: application
      image: normd:0.2.0
      command: [normctl]
      args: [bench, --sample=4x64x16384, --kind=instance, --transport=shm, --verify, --seconds=1]
      env:
        - {name: NORMD_SERVER, value: "unix:/run/normd/normd.sock"}
      securityContext: *restricted
      volumeMounts: *shared
  volumes:
    - {name: socket, emptyDir: {}}
    - {name: memory, emptyDir: {medium: Memory, sizeLimit: 2Gi}}
