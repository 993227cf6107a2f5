# Each alert has an entry in docs/monitoring.md.
# tacl_model_state is what `tacl status` shows, so these rules do not judge a model anew.
# Totals move from one scheduler to the other in a failover, so they are taken across instances before any increase().
groups:
  - name: tacl
    rules:
      - alert: TaclBoundMissed
        expr: |
          max by (job, model) (tacl_model_state{state="late"})
          or increase(max by (job, model) (tacl_bound_violations_total)[15m:15s]) > 0
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.model }} has missed a bound."
          runbook: docs/monitoring.md#taclboundmissed

      - alert: TaclBoundAtRisk
        expr: max by (job, model) (tacl_model_state{state="at risk"})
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
          max by (job, model) (tacl_model_state{state="failing"})
          or max by (job, model) (tacl_model_state{state="retrying"})
          and increase(max by (job, model) (tacl_failed_attempts_total)[1h:15s]) >= 3
        labels:
          severity: warning
        annotations:
          summary: "Updates of {{ $labels.model }} fail."
          runbook: docs/monitoring.md#taclupdatesfailing

      - alert: TaclCandidateWaiting
        expr: time() - min by (job, model) (tacl_candidate_timestamp_seconds) > 86400
        labels:
          severity: warning
        annotations:
          summary: "A candidate of {{ $labels.model }} has waited for a decision for over a day."
          runbook: docs/monitoring.md#taclcandidatewaiting

      # Every state that needs attention and has no alert of its own, those of later releases included.
      - alert: TaclModelNeedsAttention
        expr: |
          max by (job, model, state) (
            tacl_model_state{level=~"error|warning", state!~"late|at risk|failing|retrying|unwatched"}
          )
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.model }} needs attention: {{ $labels.state }}."
          runbook: docs/monitoring.md#taclmodelneedsattention

      - alert: TaclSchedulerProblem
        expr: max by (job) (tacl_scheduler_problems) > 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: The scheduler has a problem, such as a config that it cannot load.
          runbook: docs/monitoring.md#taclschedulerproblem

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
        expr: max by (job, model) (tacl_model_state{state="unwatched"})
        for: 4m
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
