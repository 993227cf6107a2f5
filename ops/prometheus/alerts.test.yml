# promtool test rules alerts.test.yml
rule_files: [alerts.yml]
evaluation_interval: 1m

tests:
  - name: A bound alerts as it passes, and for as long as the request stays open
    interval: 1m
    input_series:
      - {series: 'tacl_overdue_requests{job="tacl", instance="a", model="m"}', values: 0x4 1x40 0x10}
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
      - {series: 'tacl_at_risk_requests{job="tacl", instance="a", model="m"}', values: 0 1 0 2 2 0}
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

  - name: A request that failed for good alerts, and one failed attempt does not
    interval: 1m
    input_series:
      - {series: 'tacl_requests_ended_total{job="tacl", instance="a", model="m", outcome="failed"}', values: 0x4 1x70}
      - {series: 'tacl_requests_ended_total{job="tacl", instance="a", model="n", outcome="published"}', values: 0+1x70}
      - {series: 'tacl_failed_attempts_total{job="tacl", instance="a", model="n"}', values: 0x4 1x70}
    alert_rule_test:
      - {alertname: TaclUpdatesFailing, eval_time: 10m, exp_alerts: &failing [{
          exp_labels: {job: tacl, model: m, severity: warning},
          exp_annotations: {
            summary: "Updates of m fail, or are rejected by its gate.",
            runbook: "docs/monitoring.md#taclupdatesfailing"}}]}
      - {alertname: TaclUpdatesFailing, eval_time: 70m}

  - name: Three failed attempts alert
    interval: 1m
    input_series:
      - {series: 'tacl_failed_attempts_total{job="tacl", instance="a", model="m"}', values: 0x4 1 2 3x10}
    alert_rule_test:
      - {alertname: TaclUpdatesFailing, eval_time: 6m}
      - {alertname: TaclUpdatesFailing, eval_time: 8m, exp_alerts: *failing}

  - name: Three rejections in a row alert
    interval: 1m
    input_series:
      - {series: 'tacl_rejections_in_a_row{job="tacl", instance="a", model="m"}', values: 1 2 3 0}
    alert_rule_test:
      - {alertname: TaclUpdatesFailing, eval_time: 1m}
      - {alertname: TaclUpdatesFailing, eval_time: 2m, exp_alerts: *failing}
      - {alertname: TaclUpdatesFailing, eval_time: 3m}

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
      - {series: 'tacl_watcher_heard_timestamp_seconds{job="tacl", instance="a", model="m"}', values: 0+60x4 240x10 960}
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
