# These rules assume that the scrape job is named "memlease".
groups:
  - name: memlease
    rules:
      - alert: MemleaseDown
        expr: up{job="memlease"} == 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: The daemon does not answer, so its workers cannot grow. Read its log.
      - alert: MemleaseRestarting
        expr: changes(process_start_time_seconds{job="memlease"}[15m]) > 2
        labels: { severity: warning }
        annotations:
          summary: The daemon keeps restarting. Read its log.
      - alert: MemleaseCatalogueBehind
        expr: memlease_catalogue_behind == 1
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: A restart would lose buffers. Make room in the state directory.
      - alert: MemleaseBuffersLost
        expr: memlease_lost_buffers > 0
        labels: { severity: warning }
        annotations:
          summary: A restart has lost buffers. `memlease ls --lost` names them.
      - alert: MemleaseOutOfMemory
        expr: increase(memlease_out_of_memory_total[5m]) > 0
        labels: { severity: warning }
        annotations:
          summary: Requests on {{ $labels.device }} fail by {{ $labels.cause }}. See `memlease events`.
      - alert: MemleaseDiskTierFull
        expr: memlease_tier_used_bytes{tier="disk"} > 0.9 * memlease_tier_capacity_bytes
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: Idle memory will soon have nowhere to go. Delete buffers, or raise swap_capacity.
      - alert: MemleaseThrashing
        expr: rate(memlease_swap_seconds_total{direction="in"}[10m]) > 0.5
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: Buffers of {{ $labels.device }} are swapped in half of the time. Run fewer jobs.
      - alert: MemleaseDescriptorsLow
        expr: memlease_descriptors_left < 100
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: New leases and host buffers will soon fail. Raise the daemon's limit.
      - alert: MemleaseBarrierStalled
        expr: memlease_barrier_wait_seconds > 120
        labels: { severity: warning }
        annotations:
          summary: A barrier has waited for two minutes. `memlease groups` names the missing rank.
      - alert: MemleaseBarrierBroken
        expr: increase(memlease_barrier_failures_total[5m]) > 0
        labels: { severity: warning }
        annotations:
          summary: A rank has died, left or been late. `memlease events` names it.
      # The ranks of a cancelled job die together, so this counts the scrapes that saw a death.
      - alert: MemleaseWorkersDying
        expr: changes(memlease_worker_deaths_total[15m]) > 2
        labels: { severity: warning }
        annotations:
          summary: Workers keep dying. `memlease events` names them.
