device: cpu
flags:
  host-memory: 1GiB
  max-message-bytes: 66MiB
  max-queued-bytes: 512MiB
  max-inflight-bytes: 1GiB
  max-resident-bytes: 512MiB
  max-waiting-calls: 256
  max-streams: 64
  arrival-slots: 8
  grpc-memory: 2304MiB
  cpu-threads: 2
  spin: 0
resources:
  requests: {cpu: "2", memory: 7Gi}
  limits: {memory: 7Gi, nvidia.com/gpu: null}
tolerations: []
