apiVersion: 1
providers:
  - name: normd
    options: {path: /etc/grafana/dashboards}
