rule_files: [alerts.yaml]
tests:
  - interval: 1m
    input_series:
      - { series: 'memlease_out_of_memory_total{device="gpu0",cause="quota"}', values: 0x9 1x20 }
      - { series: 'memlease_tier_used_bytes{tier="disk"}', values: 50x4 95x20 }
      - { series: 'memlease_tier_capacity_bytes{tier="disk"}', values: 100x25 }
    alert_rule_test:
      - { eval_time: 9m, alertname: MemleaseOutOfMemory }
      - eval_time: 11m
        alertname: MemleaseOutOfMemory
        exp_alerts:
          - exp_labels: { severity: warning, device: gpu0, cause: quota }
            exp_annotations: { summary: Requests on gpu0 fail by quota. See `memlease top`. }
      - { eval_time: 20m, alertname: MemleaseOutOfMemory }
      - { eval_time: 10m, alertname: MemleaseDiskTierFull }
      - eval_time: 16m
        alertname: MemleaseDiskTierFull
        exp_alerts:
          - exp_labels: { severity: warning, tier: disk }
            exp_annotations:
              summary: Idle memory will soon have nowhere to go. Delete buffers, or raise swap_capacity.
