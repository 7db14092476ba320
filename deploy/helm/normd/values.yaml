image:
  # No image is published; push one that deploy/Dockerfile built.
  repository: normd
  tag: ""  # Default: the chart's appVersion.
  pullPolicy: IfNotPresent
imagePullSecrets: []

replicas: 2

# Named, so that a pod without its GPU fails and does not fall back to the CPU.
device: cuda:0

# More flags of normd, by name. These values keep the server's memory under
# resources.limits.memory. If you raise one, work out the sum in docs/memory.md again.
flags:
  max-message-bytes: 130MiB
  max-queued-bytes: 2GiB
  max-inflight-bytes: 4GiB
  max-waiting-calls: 1024
  max-streams: 128
  grpc-memory: 9GiB

resources:
  requests: {cpu: "8", memory: 16Gi}
  limits: {memory: 16Gi, nvidia.com/gpu: 1}

# The most of each limit that one identity may hold. It needs tokens or mutual TLS, below.
identityShare: 1

# Callers reconnect this often, and those of the headless Service find new replicas then.
# 0 is never.
maxConnectionAgeSeconds: 300
drain:
  # Time for the pod to leave the Services while it still answers.
  delaySeconds: 5
  timeoutSeconds: 20

tls:
  # A Secret with tls.crt and tls.key.
  secretName: ""
  # Also require client certificates, signed by that Secret's ca.crt.
  mutual: false
tokens:
  # A Secret whose key "tokens" is the file for --token-file.
  secretName: ""

service:
  port: 50051
  # ClientIP keeps each caller's pod on one replica, as handles need. None balances connections.
  sessionAffinity: ClientIP

disruptionBudget:
  enabled: true
  maxUnavailable: 1

autoscaling:
  # Needs an adapter that serves `metric`; see docs/deployment.md.
  enabled: false
  minReplicas: 2
  maxReplicas: 8
  metric: normd_queue_seconds
  targetMilliseconds: 5

serviceMonitor:
  enabled: false
  interval: 15s
  labels: {}

networkPolicy:
  enabled: true
  # NetworkPolicyPeers. By default the pods of this namespace may call, and any pod may scrape.
  callers: [{podSelector: {}}]
  scrapers: [{namespaceSelector: {}}]

# The container's environment, as a list of Kubernetes EnvVars. Set LD_LIBRARY_PATH here if your
# cluster mounts the NVIDIA driver outside the system's folders and /usr/local/nvidia.
env: []

runtimeClassName: ""
podAnnotations: {}
nodeSelector: {}
affinity: {}
tolerations:
  - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
