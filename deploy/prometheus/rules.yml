groups:
  - name: normd
    rules:
      - alert: NormdDown
        expr: up{job=~".*normd.*"} == 0 or normd_ready == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: normd is down or not ready. After a device fault it exits, so read its last log.

      # A pod that is pending is not scraped, so the rule above has nothing to look at.
      - alert: NormdAbsent
        expr: absent(up{job=~".*normd.*"})
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Prometheus finds no normd to scrape. Its pods may be waiting for a GPU.

      # Callers' own mistakes and cancellations are left out.
      - alert: NormdFailingCalls
        expr: >
          sum by (job, instance) (rate(normd_requests_total{code=~"UNAVAILABLE|INTERNAL|DEADLINE_EXCEEDED"}[5m]))
          / sum by (job, instance) (rate(normd_requests_total[5m])) > 0.01
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Over 1% of calls fail or run out of time.

      - alert: NormdSheddingLoad
        expr: >
          sum by (job, instance) (rate(normd_requests_total{code="RESOURCE_EXHAUSTED"}[5m]))
          / sum by (job, instance) (rate(normd_requests_total[5m])) > 0.05
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Over 5% of calls are refused, for overload or at a limit. The log says which.

      - alert: NormdSlowQueue
        expr: >
          histogram_quantile(0.99, sum by (job, instance, le)
          (rate(normd_stage_duration_seconds_bucket{stage="queue"}[5m]))) > 0.25
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Calls wait over 250 ms for a stream, memory or other ranks.

      - alert: NormdResidentMemoryLow
        expr: >
          normd_resident_bytes / normd_resident_capacity_bytes > 0.9
          or max without (device) (normd_device_resident_bytes) * count without (device) (normd_device_resident_bytes)
          / normd_resident_capacity_bytes > 0.9
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Resident tensors fill over 90% of --max-resident-bytes.

      - alert: NormdAbortingCalls
        expr: increase(normd_aborted_calls_total[10m]) > 5
        labels: {severity: warning}
        annotations:
          summary: Callers pause in the middle of calls, and are cut off.

      - alert: NormdReloadFailed
        expr: normd_reload_failed == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: A changed token file or certificate was refused. The log says why.

      - alert: NormdFailedAuthentications
        expr: sum by (job, instance) (rate(normd_requests_total{code="UNAUTHENTICATED"}[5m])) > 0.1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Callers keep showing a wrong token, or none. The log has their addresses.

      - alert: NormdCertificateExpiring
        expr: normd_certificate_expiry_timestamp_seconds - time() < 14 * 24 * 3600
        labels: {severity: warning}
        annotations:
          summary: A certificate of --tls-cert expires within 14 days, or has expired.
