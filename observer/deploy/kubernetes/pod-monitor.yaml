# Needs the Prometheus Operator, and whatever labels your Prometheus's podMonitorSelector asks for.
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: stormlog-observe
  namespace: stormlog
  labels:
    app.kubernetes.io/name: stormlog-observe
spec:
  jobLabel: app.kubernetes.io/name
  selector:
    matchLabels:
      app.kubernetes.io/name: stormlog-observe
  podMetricsEndpoints:
    # `namespace` is the agent's own. A job has `job_namespace` and `job_pod`.
    - port: metrics
      interval: 15s
      authorization:
        credentials: { name: stormlog-observe-metrics, key: token }
      relabelings:
        # The dashboards and alerts name a node by `instance`.
        - action: replace
          sourceLabels: [__meta_kubernetes_pod_node_name]
          targetLabel: instance
        # Otherwise each rollout would start every series anew.
        - action: labeldrop
          regex: pod
