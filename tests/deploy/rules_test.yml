# For promtool. Each alert fires for the sick instance, and not for the well one beside it.
rule_files: [../../deploy/prometheus/rules.yml]
tests:
  - interval: 1m
    input_series:
      - {series: 'up{job="normd",instance="sick"}', values: 0x20}
      - {series: 'up{job="normd",instance="well"}', values: 1x20}
      - {series: 'normd_ready{job="normd",instance="well"}', values: 1x18 0 1}
      - {series: 'normd_requests_total{job="normd",instance="sick",code="OK"}', values: 0+920x20}
      - {series: 'normd_requests_total{job="normd",instance="sick",code="UNAVAILABLE"}', values: 0+20x20}
      - {series: 'normd_requests_total{job="normd",instance="sick",code="RESOURCE_EXHAUSTED"}', values: 0+60x20}
      - {series: 'normd_requests_total{job="normd",instance="well",code="INVALID_ARGUMENT"}', values: 0+955x20}
      - {series: 'normd_requests_total{job="normd",instance="well",code="UNAVAILABLE"}', values: 0+5x20}
      - {series: 'normd_requests_total{job="normd",instance="well",code="RESOURCE_EXHAUSTED"}', values: 0+40x20}
      - {series: 'normd_stage_duration_seconds_bucket{job="normd",instance="sick",stage="queue",le="0.25"}', values: 0+90x20}
      - {series: 'normd_stage_duration_seconds_bucket{job="normd",instance="sick",stage="queue",le="1"}', values: 0+100x20}
      - {series: 'normd_stage_duration_seconds_bucket{job="normd",instance="sick",stage="queue",le="+Inf"}', values: 0+100x20}
      - {series: 'normd_stage_duration_seconds_bucket{job="normd",instance="well",stage="queue",le="0.25"}', values: 0+100x20}
      - {series: 'normd_stage_duration_seconds_bucket{job="normd",instance="well",stage="queue",le="+Inf"}', values: 0+100x20}
      - {series: 'normd_resident_bytes{job="normd",instance="sick"}', values: 91x20}
      - {series: 'normd_resident_bytes{job="normd",instance="well"}', values: 89x20}
      - {series: 'normd_resident_capacity_bytes{job="normd",instance="sick"}', values: 100x20}
      - {series: 'normd_resident_capacity_bytes{job="normd",instance="well"}', values: 100x20}
      - {series: 'normd_aborted_calls_total{job="normd",instance="sick"}', values: 0+1x20}
      - {series: 'normd_aborted_calls_total{job="normd",instance="well"}', values: 50x20}
      - {series: 'normd_reload_failed{job="normd",instance="sick",files="tokens"}', values: 1x20}
      - {series: 'normd_reload_failed{job="normd",instance="well",files="tokens"}', values: 0x18 1 0}
      - {series: 'normd_requests_total{job="normd",instance="sick",code="UNAUTHENTICATED"}', values: 0+10x20}
      - {series: 'normd_requests_total{job="normd",instance="well",code="UNAUTHENTICATED"}', values: 0+1x20}
      - {series: 'normd_certificate_expiry_timestamp_seconds{job="normd",instance="sick"}', values: 1200000x20}
      - {series: 'normd_certificate_expiry_timestamp_seconds{job="normd",instance="well"}', values: 1300000x20}
    promql_expr_test:
      - expr: count by (alertname, instance) (ALERTS{alertstate="firing"})
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="NormdDown",instance="sick"}', value: 1}
          - {labels: '{alertname="NormdFailingCalls",instance="sick"}', value: 1}
          - {labels: '{alertname="NormdSheddingLoad",instance="sick"}', value: 1}
          - {labels: '{alertname="NormdSlowQueue",instance="sick"}', value: 1}
          - {labels: '{alertname="NormdResidentMemoryLow",instance="sick"}', value: 1}
          - {labels: '{alertname="NormdAbortingCalls",instance="sick"}', value: 1}
          - {labels: '{alertname="NormdReloadFailed",instance="sick"}', value: 1}
          - {labels: '{alertname="NormdFailedAuthentications",instance="sick"}', value: 1}
          - {labels: '{alertname="NormdCertificateExpiring",instance="sick"}', value: 1}
  # Nothing is scraped, apart from a server with one of its two devices full.
  - interval: 1m
    input_series:
      - {series: 'normd_device_resident_bytes{instance="two",device="cuda:0"}', values: 95x20}
      - {series: 'normd_device_resident_bytes{instance="two",device="cuda:1"}', values: 0x20}
      - {series: 'normd_resident_bytes{instance="two"}', values: 95x20}
      - {series: 'normd_resident_capacity_bytes{instance="two"}', values: 200x20}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="NormdAbsent"}', value: 1}
          - {labels: '{alertname="NormdResidentMemoryLow"}', value: 1}
