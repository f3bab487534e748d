global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  # The alert for an agent that is down looks for a job name that has "stormlog" in it.
  - job_name: stormlog
    # For agents that have STORMLOG_METRICS_TOKEN:
    #authorization:
    #  credentials_file: /etc/prometheus/stormlog-token
    static_configs:
      # One for each node. An agent that is scraped from elsewhere needs `--listen 0.0.0.0:9477`.
      - targets: ["localhost:9477"]
