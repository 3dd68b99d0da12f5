rule_files: [alerts.yaml]
tests:
  - interval: 1m
    input_series:
      - { series: 'memlease_out_of_memory_total{device="gpu0",cause="quota"}', values: 0x9 1x20 }
      - { series: 'memlease_tier_used_bytes{tier="disk"}', values: 50x4 95x20 }
      - { series: 'memlease_tier_capacity_bytes{tier="disk"}', values: 100x25 }
      - { series: memlease_barrier_failures_total, values: 0x9 3x20 }
      - { series: memlease_worker_deaths_total, values: 0x4 8x4 9 10x10 }
    alert_rule_test:
      - { eval_time: 9m, alertname: MemleaseOutOfMemory }
      - eval_time: 11m
        alertname: MemleaseOutOfMemory
        exp_alerts:
          - exp_labels: { severity: warning, device: gpu0, cause: quota }
            exp_annotations: { summary: Requests on gpu0 fail by quota. See `memlease events`. }
      - { eval_time: 20m, alertname: MemleaseOutOfMemory }
      - { eval_time: 10m, alertname: MemleaseDiskTierFull }
      - eval_time: 16m
        alertname: MemleaseDiskTierFull
        exp_alerts:
          - exp_labels: { severity: warning, tier: disk }
            exp_annotations:
              summary: Idle memory will soon have nowhere to go. Delete buffers, or raise swap_capacity.
      - { eval_time: 9m, alertname: MemleaseBarrierBroken }
      - eval_time: 11m
        alertname: MemleaseBarrierBroken
        exp_alerts:
          - exp_labels: { severity: warning }
            exp_annotations:
              summary: A rank has died, left or been late. `memlease events` names it.
      - { eval_time: 9m, alertname: MemleaseWorkersDying }
      - eval_time: 12m
        alertname: MemleaseWorkersDying
        exp_alerts:
          - exp_labels: { severity: warning }
            exp_annotations: { summary: Workers keep dying. `memlease events` names them. }
