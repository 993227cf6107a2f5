# promtool test rules alerts.test.yml
rule_files: [alerts.yml]
evaluation_interval: 1m

tests:
  - name: A bound alerts as it passes, and for as long as the request stays open
    interval: 1m
    input_series:
      - {series: 'tacl_model_state{job="tacl", model="m", state="late", level="error"}', values: _x5 1x40 stale}
      - {series: 'tacl_bound_violations_total{job="tacl", instance="a", model="m"}', values: 0x4 1x51}
    alert_rule_test:
      - {alertname: TaclBoundMissed, eval_time: 4m}
      - {alertname: TaclBoundMissed, eval_time: 5m, exp_alerts: &missed [{
          exp_labels: {job: tacl, model: m, severity: warning},
          exp_annotations: {summary: m has missed a bound., runbook: "docs/monitoring.md#taclboundmissed"}}]}
      - {alertname: TaclBoundMissed, eval_time: 40m, exp_alerts: *missed}
      - {alertname: TaclBoundMissed, eval_time: 50m}

  - name: A miss between two scrapes alerts, also across a failover
    interval: 1m
    input_series:
      - {series: 'tacl_bound_violations_total{job="tacl", instance="a", model="m"}', values: 7x4 stale}
      - {series: 'tacl_bound_violations_total{job="tacl", instance="b", model="m"}', values: _x6 8x30}
    alert_rule_test:
      - {alertname: TaclBoundMissed, eval_time: 8m, exp_alerts: *missed}
      - {alertname: TaclBoundMissed, eval_time: 25m}

  - name: A failover does not make old misses or failures new
    interval: 1m
    input_series:
      - {series: 'tacl_bound_violations_total{job="tacl", instance="a", model="m"}', values: 7x4 stale}
      - {series: 'tacl_bound_violations_total{job="tacl", instance="b", model="m"}', values: _x6 7x30}
      - {series: 'tacl_failed_attempts_total{job="tacl", instance="a", model="m"}', values: 9x4 stale}
      - {series: 'tacl_failed_attempts_total{job="tacl", instance="b", model="m"}', values: _x6 9x30}
    alert_rule_test:
      - {alertname: TaclBoundMissed, eval_time: 8m}
      - {alertname: TaclUpdatesFailing, eval_time: 8m}

  - name: A forecast must stay late to alert
    interval: 1m
    input_series:
      - {series: 'tacl_model_state{job="tacl", model="m", state="at risk", level="warning"}', values: _ 1 stale 1 1 stale}
    alert_rule_test:
      - {alertname: TaclBoundAtRisk, eval_time: 1m}
      - {alertname: TaclBoundAtRisk, eval_time: 4m, exp_alerts: [{
          exp_labels: {job: tacl, model: m, severity: warning},
          exp_annotations: {summary: m is about to miss a bound., runbook: "docs/monitoring.md#taclboundatrisk"}}]}
      - {alertname: TaclBoundAtRisk, eval_time: 5m}

  - name: A model is stale an hour after a version was due, however long its bound
    interval: 1m
    input_series:
      - {series: 'tacl_due_timestamp_seconds{job="tacl", instance="a", model="m"}', values: 600x90 stale}
      - {series: 'tacl_due_timestamp_seconds{job="tacl", instance="a", model="slow"}', values: 172800x100}
    alert_rule_test:
      - {alertname: TaclModelStale, eval_time: 70m}
      - {alertname: TaclModelStale, eval_time: 80m, exp_alerts: [{
          exp_labels: {job: tacl, model: m, severity: critical},
          exp_annotations: {
            summary: A new version of m was due 1h 10m 0s ago., runbook: "docs/monitoring.md#taclmodelstale"}}]}
      - {alertname: TaclModelStale, eval_time: 92m}

  - name: A failing model alerts for as long as it fails, and one failed attempt does not
    interval: 1m
    input_series:
      - {series: 'tacl_model_state{job="tacl", model="m", state="failing", level="error"}', values: _x5 1x100 stale}
      - {series: 'tacl_model_state{job="tacl", model="n", state="retrying", level="warning"}', values: _x5 1x100}
      - {series: 'tacl_failed_attempts_total{job="tacl", instance="a", model="n"}', values: 0x4 1x100}
    alert_rule_test:
      - {alertname: TaclUpdatesFailing, eval_time: 10m, exp_alerts: &failing [{
          exp_labels: {job: tacl, model: m, severity: warning},
          exp_annotations: {summary: Updates of m fail., runbook: "docs/monitoring.md#taclupdatesfailing"}}]}
      - {alertname: TaclUpdatesFailing, eval_time: 100m, exp_alerts: *failing}
      - {alertname: TaclUpdatesFailing, eval_time: 107m}
      - {alertname: TaclModelNeedsAttention, eval_time: 100m}

  - name: Three failed attempts alert until a version is published
    interval: 1m
    input_series:
      - {series: 'tacl_model_state{job="tacl", model="m", state="retrying", level="warning"}', values: _x5 1x5 stale}
      - {series: 'tacl_failed_attempts_total{job="tacl", instance="a", model="m"}', values: 0x4 1 2 3x10}
    alert_rule_test:
      - {alertname: TaclUpdatesFailing, eval_time: 6m}
      - {alertname: TaclUpdatesFailing, eval_time: 8m, exp_alerts: *failing}
      - {alertname: TaclUpdatesFailing, eval_time: 12m}

  - name: A candidate alerts once it has waited for a day, until it is decided on
    interval: 1m
    input_series:
      - {series: 'tacl_candidate_timestamp_seconds{job="tacl", model="m"}', values: -85800x20 stale}
    alert_rule_test:
      - {alertname: TaclCandidateWaiting, eval_time: 9m}
      - {alertname: TaclCandidateWaiting, eval_time: 12m, exp_alerts: [{
          exp_labels: {job: tacl, model: m, severity: warning},
          exp_annotations: {
            summary: A candidate of m has waited for a decision for over a day.,
            runbook: "docs/monitoring.md#taclcandidatewaiting"}}]}
      - {alertname: TaclCandidateWaiting, eval_time: 23m}

  - name: Any other trouble alerts, also on a paused model, and a pause does not
    interval: 1m
    input_series:
      - {series: 'tacl_model_state{job="tacl", model="m", state="check data", level="warning"}', values: 1x10 stale}
      - {series: 'tacl_model_state{job="tacl", model="m", state="paused", level="notice"}', values: 1x20}
    alert_rule_test:
      - {alertname: TaclModelNeedsAttention, eval_time: 4m}
      - {alertname: TaclModelNeedsAttention, eval_time: 6m, exp_alerts: [{
          exp_labels: {job: tacl, model: m, state: check data, severity: warning},
          exp_annotations: {
            summary: "m needs attention: check data.", runbook: "docs/monitoring.md#taclmodelneedsattention"}}]}
      - {alertname: TaclModelNeedsAttention, eval_time: 12m}

  - name: A bad edit alerts unless it is soon mended
    interval: 1m
    input_series:
      - {series: 'tacl_scheduler_problems{job="tacl", instance="a"}', values: 0 1 1 0 1x10}
    alert_rule_test:
      - {alertname: TaclSchedulerProblem, eval_time: 6m}
      - {alertname: TaclSchedulerProblem, eval_time: 10m, exp_alerts: [{
          exp_labels: {job: tacl, severity: warning},
          exp_annotations: {
            summary: "The scheduler has a problem, such as a config that it cannot load.",
            runbook: "docs/monitoring.md#taclschedulerproblem"}}]}

  - name: No leader, whether the schedulers answer or not, and whatever another pool does
    interval: 1m
    input_series:
      - {series: 'up{job="tacl", instance="a"}', values: 1x4 0x20}
      - {series: 'tacl_leader{job="tacl", instance="a"}', values: 1x4 stale}
      - {series: 'up{job="tacl", instance="b"}', values: 1x14 0x10}
      - {series: 'tacl_leader{job="tacl", instance="b"}', values: 0x5 1x3 0x4 stale}
      - {series: 'up{job="tacl-other", instance="c"}', values: 1x25}
      - {series: 'tacl_leader{job="tacl-other", instance="c"}', values: 1x25}
    alert_rule_test:
      - {alertname: TaclNoLeader, eval_time: 5m}
      - {alertname: TaclNoLeader, eval_time: 8m}
      - {alertname: TaclNoLeader, eval_time: 13m, exp_alerts: &leaderless [{
          exp_labels: {job: tacl, severity: critical},
          exp_annotations: &no_leader {
            summary: "No scheduler leads, so nothing is trained.", runbook: "docs/monitoring.md#taclnoleader"}}]}
      - {alertname: TaclNoLeader, eval_time: 20m, exp_alerts: *leaderless}

  - name: No leader, when discovery finds no scheduler at all
    interval: 1m
    input_series:
      - {series: 'up{job="node", instance="a"}', values: 1x10}
    alert_rule_test:
      - {alertname: TaclNoLeader, eval_time: 3m, exp_alerts: [{
          exp_labels: {severity: critical}, exp_annotations: *no_leader}]}

  - name: A watcher is silent after five minutes
    interval: 1m
    input_series:
      - {series: 'tacl_model_state{job="tacl", model="m", state="unwatched", level="error"}', values: _x6 1x9 stale}
    alert_rule_test:
      - {alertname: TaclWatcherSilent, eval_time: 9m}
      - {alertname: TaclWatcherSilent, eval_time: 10m, exp_alerts: [{
          exp_labels: {job: tacl, model: m, severity: critical},
          exp_annotations: {
            summary: "No watcher looks after m, so its new data triggers nothing.",
            runbook: "docs/monitoring.md#taclwatchersilent"}}]}
      - {alertname: TaclWatcherSilent, eval_time: 16m}

  - name: A lost worker alerts for a while, and a restart of the scheduler does not
    interval: 1m
    input_series:
      - {series: 'tacl_workers_lost_total{job="tacl", instance="a"}', values: 0x4 1x24 0x10}
    alert_rule_test:
      - {alertname: TaclWorkerLost, eval_time: 4m}
      - {alertname: TaclWorkerLost, eval_time: 6m, exp_alerts: [{
          exp_labels: {job: tacl, severity: warning},
          exp_annotations: {
            summary: A worker went silent without saying goodbye., runbook: "docs/monitoring.md#taclworkerlost"}}]}
      - {alertname: TaclWorkerLost, eval_time: 32m}
