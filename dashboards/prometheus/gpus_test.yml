# Each group has series that must fire its alert, and near misses that must not.
rule_files: [alerts.yml]
tests:
  - name: xid
    interval: 1m
    input_series:
      # The same Xid again.
      - {series: 'stormlog_gpu_xid_errors_total{instance="a",gpu="0"}', values: 1x19 2x30}
      - {series: 'stormlog_gpu_last_xid{instance="a",gpu="0"}', values: 79x50}
      # An old one, and then a restart of the agent.
      - {series: 'stormlog_gpu_xid_errors_total{instance="a",gpu="1"}', values: 3x17 0x30}
      - {series: 'stormlog_gpu_last_xid{instance="a",gpu="1"}', values: 74x17 stale}
      # A program's error.
      - {series: 'stormlog_gpu_xid_errors_total{instance="a",gpu="2"}', values: 0x19 1x30}
      - {series: 'stormlog_gpu_last_xid{instance="a",gpu="2"}', values: 31x50}
    alert_rule_test:
      - {alertname: StormlogGpuXid, eval_time: 19m, exp_alerts: []}
      - alertname: StormlogGpuXid
        eval_time: 21m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, gpu: "0"}
            exp_annotations:
              summary: GPU 0 on a reported Xid 79
              causes: Failing memory, a link error, or a GPU that fell off the bus.
              runbook: docs/runbook.md#gpu-xid
      - {alertname: StormlogGpuXid, eval_time: 36m, exp_alerts: []}

  - name: ecc
    interval: 1m
    input_series:
      - {series: 'stormlog_gpu_ecc_errors_total{instance="a",gpu="0",kind="uncorrected"}', values: 0x19 1x30}
      - {series: 'stormlog_gpu_ecc_errors_total{instance="a",gpu="1",kind="corrected"}', values: 0x19 50x30}
      # A few corrected ones; old ones, and then a restart of the agent.
      - {series: 'stormlog_gpu_ecc_errors_total{instance="a",gpu="2",kind="corrected"}', values: 0x19 5x30}
      - {series: 'stormlog_gpu_ecc_errors_total{instance="a",gpu="2",kind="uncorrected"}', values: 2x17 0x30}
    alert_rule_test:
      - {alertname: StormlogGpuEccError, eval_time: 19m, exp_alerts: []}
      - alertname: StormlogGpuEccError
        eval_time: 21m
        exp_alerts:
          - exp_labels: {severity: critical, instance: a, gpu: "0", kind: uncorrected}
            exp_annotations:
              <<: &gpu-ecc-error
                causes: Failing GPU memory.
                runbook: docs/runbook.md#gpu-ecc-error
              summary: GPU 0 on a has new uncorrected ECC errors
          - exp_labels: {severity: warning, instance: a, gpu: "1", kind: corrected}
            exp_annotations: {<<: *gpu-ecc-error, summary: GPU 1 on a has new corrected ECC errors}
      - {alertname: StormlogGpuEccError, eval_time: 36m, exp_alerts: []}

  - name: throttled
    interval: 1m
    input_series:
      - {series: 'stormlog_gpu_throttled_seconds_total{instance="a",gpu="0",reason="software_thermal"}', values: 0x9 0+30x30}
      # At its power limit; hot 15% of the time; hot for three minutes.
      - {series: 'stormlog_gpu_throttled_seconds_total{instance="a",gpu="1",reason="power_cap"}', values: 0+60x40}
      - {series: 'stormlog_gpu_throttled_seconds_total{instance="a",gpu="2",reason="software_thermal"}', values: 0+9x40}
      - {series: 'stormlog_gpu_throttled_seconds_total{instance="a",gpu="3",reason="hardware_thermal"}', values: 0x19 60 120 180x20}
    alert_rule_test:
      - {alertname: StormlogGpuThrottled, eval_time: 15m, exp_alerts: []}
      - alertname: StormlogGpuThrottled
        eval_time: 25m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, gpu: "0", reason: software_thermal}
            exp_annotations:
              summary: GPU 0 on a is throttled 50% of the time (software_thermal)
              causes: A failed fan, blocked airflow, a hot aisle, or a weak power supply.
              runbook: docs/runbook.md#gpu-throttled

  - name: lost
    interval: 1m
    input_series:
      - {series: 'stormlog_gpu_up{instance="a",gpu="0"}', values: 1x9 0x10}
      # One slow answer.
      - {series: 'stormlog_gpu_up{instance="a",gpu="1"}', values: 1x14 0 1x4}
    alert_rule_test:
      - {alertname: StormlogGpuLost, eval_time: 9m, exp_alerts: []}
      - alertname: StormlogGpuLost
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: critical, instance: a, gpu: "0"}
            exp_annotations:
              summary: GPU 0 on a does not answer
              causes: A GPU that fell off the bus, or a driver that hangs.
              runbook: docs/runbook.md#gpu-lost
