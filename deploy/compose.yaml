# normd on the CPU, with Prometheus and Grafana, all on loopback. For a GPU, add
# -f deploy/compose.gpu.yaml.
name: normd

services:
  normd:
    image: normd
    build:
      context: ..
      dockerfile: deploy/Dockerfile
    command: [--device, cpu]
    # These keep the server under mem_limit. docs/memory.md has the sum.
    environment:
      NORMD_HOST_MEMORY: 1GiB
      NORMD_MAX_MESSAGE_BYTES: 66MiB
      NORMD_MAX_QUEUED_BYTES: 512MiB
      NORMD_MAX_INFLIGHT_BYTES: 1GiB
      NORMD_MAX_RESIDENT_BYTES: 512MiB
      NORMD_MAX_WAITING_CALLS: "256"
      NORMD_MAX_STREAMS: "64"
      NORMD_ARRIVAL_SLOTS: "8"
    mem_limit: 7g
    ports: ["127.0.0.1:50051:50051"]
    read_only: true
    cap_drop: [ALL]
    restart: unless-stopped
    healthcheck:
      test: [CMD, normctl, health]

  prometheus:
    image: prom/prometheus:v3.5.0
    volumes:
      - ./prometheus/prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ./prometheus/rules.yml:/etc/prometheus/rules.yml:ro
    ports: ["127.0.0.1:9090:9090"]

  grafana:
    image: grafana/grafana:12.1.0
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/normd.json
    volumes:
      - ./grafana/datasource.yml:/etc/grafana/provisioning/datasources/normd.yml:ro
      - ./grafana/provider.yml:/etc/grafana/provisioning/dashboards/normd.yml:ro
      - ./grafana/dashboard.json:/etc/grafana/dashboards/normd.json:ro
    ports: ["127.0.0.1:3000:3000"]
