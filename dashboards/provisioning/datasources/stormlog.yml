# Leave this file out if Grafana already has your Prometheus.
apiVersion: 1
datasources:
  # Grafana overwrites any data source that has the same name, so this one is ours alone.
  - name: Stormlog Prometheus
    uid: stormlog-prometheus
    type: prometheus
    access: proxy
    url: http://localhost:9090
    jsonData:
      # Prometheus' scrape_interval. Grafana sizes the windows of rates by it.
      timeInterval: 15s
