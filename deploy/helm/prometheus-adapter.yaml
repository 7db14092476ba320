# Values for the prometheus-adapter chart, which then serves the metric that normd's
# autoscaler reads: the mean time that a call waits to be read or to be run.
rules:
  custom:
    - seriesQuery: normd_stage_duration_seconds_count{namespace!="",pod!=""}
      resources:
        overrides:
          namespace: {resource: namespace}
          pod: {resource: pod}
      name: {as: normd_queue_seconds}
      metricsQuery: >
        sum by (<<.GroupBy>>) (rate(normd_stage_duration_seconds_sum{stage=~"slot|queue",<<.LabelMatchers>>}[1m]))
        / clamp_min(sum by (<<.GroupBy>>) (rate(normd_stage_duration_seconds_count{stage="queue",<<.LabelMatchers>>}[1m])), 0.001)
