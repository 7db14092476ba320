global:
  scrape_interval: 5s
  evaluation_interval: 5s
rule_files: [rules.yml]
scrape_configs:
  - job_name: normd
    static_configs:
      - targets: ["normd:9464"]
