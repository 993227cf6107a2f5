# Each alert has an entry in docs/monitoring.md.
# Totals move from one scheduler to the other in a failover, so they are taken across instances before any increase().
groups:
  - name: tacl
    rules:
      - alert: TaclBoundMissed
        expr: |
          max by (job, model) (tacl_overdue_requests) > 0
          or increase(max by (job, model) (tacl_bound_violations_total)[15m:15s]) > 0
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.model }} has missed a bound."
          runbook: docs/monitoring.md#taclboundmissed

      - alert: TaclBoundAtRisk
        expr: max by (job, model) (tacl_at_risk_requests) > 0
        for: 1m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.model }} is about to miss a bound."
          runbook: docs/monitoring.md#taclboundatrisk

      - alert: TaclModelStale
        expr: time() - min by (job, model) (tacl_due_timestamp_seconds) > 3600
        labels:
          severity: critical
        annotations:
          summary: "A new version of {{ $labels.model }} was due {{ $value | humanizeDuration }} ago."
          runbook: docs/monitoring.md#taclmodelstale

      - alert: TaclUpdatesFailing
        expr: |
          increase(max by (job, model) (tacl_requests_ended_total{outcome="failed"})[1h:15s]) > 0
          or increase(max by (job, model) (tacl_failed_attempts_total)[1h:15s]) >= 3
          or max by (job, model) (tacl_rejections_in_a_row) >= 3
        labels:
          severity: warning
        annotations:
          summary: "Updates of {{ $labels.model }} fail, or are rejected by its gate."
          runbook: docs/monitoring.md#taclupdatesfailing

      - alert: TaclNoLeader
        expr: |
          (count by (job) (up{job=~"tacl.*"}) unless on (job) tacl_leader == 1)
          or absent(up{job=~"tacl.*"})
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: No scheduler leads, so nothing is trained.
          runbook: docs/monitoring.md#taclnoleader

      - alert: TaclWatcherSilent
        expr: time() - max by (job, model) (tacl_watcher_heard_timestamp_seconds) > 300
        labels:
          severity: critical
        annotations:
          summary: "No watcher looks after {{ $labels.model }}, so its new data triggers nothing."
          runbook: docs/monitoring.md#taclwatchersilent

      - alert: TaclWorkerLost
        expr: sum by (job) (increase(tacl_workers_lost_total[15m])) > 0
        labels:
          severity: warning
        annotations:
          summary: A worker went silent without saying goodbye.
          runbook: docs/monitoring.md#taclworkerlost
