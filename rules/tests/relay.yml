rule_files:
  - ../relay.yml
tests:
  - name: a pair's spike that becomes a regression is one alert
    interval: 1m
    input_series:
      - series: 'dlqd_alerts_firing{job="dlqd", instance="a", rule="spike", severity="warning"}'
        values: 0x4 stale
      - series: 'dlqd_alerts_firing{job="dlqd", instance="a", source="main", queue="mail", rule="spike", severity="warning"}'
        values: _x5 1x4 stale
      - series: 'dlqd_alerts_firing{job="dlqd", instance="a", source="main", queue="mail", rule="regression", severity="warning"}'
        values: _x10 1x4 stale
      - series: 'dlqd_alerts_firing{job="dlqd", instance="b", source="main", queue="mail", rule="spike", severity="warning"}'
        values: _x5 1x4 stale
      - series: 'dlqd_alerts_firing{job="dlqd", instance="b", source="main", queue="mail", rule="regression", severity="warning"}'
        values: _x10 1x4 stale
    alert_rule_test:
      - alertname: DlqAlertFiring
        eval_time: 4m
        exp_alerts: []
      - alertname: DlqAlertFiring
        eval_time: 5m
        exp_alerts:
          - exp_labels: { source: main, queue: mail, family: inflow, severity: warning }
            exp_annotations:
              summary: dlqd has an alert.
              description: dlqd's inflow alert fires for mail on main.
              runbook: docs/runbook.md#dlqalertfiring
      - alertname: DlqAlertFiring
        eval_time: 10m
        exp_alerts:
          - exp_labels: { source: main, queue: mail, family: inflow, severity: warning }
            exp_annotations:
              summary: dlqd has an alert.
              description: dlqd's inflow alert fires for mail on main.
              runbook: docs/runbook.md#dlqalertfiring
      - alertname: DlqAlertFiring
        eval_time: 14m
        exp_alerts:
          - exp_labels: { source: main, queue: mail, family: inflow, severity: warning }
            exp_annotations:
              summary: dlqd has an alert.
              description: dlqd's inflow alert fires for mail on main.
              runbook: docs/runbook.md#dlqalertfiring
      - alertname: DlqAlertFiring
        eval_time: 17m
        exp_alerts: []

  - name: an alert on a source has no queue
    interval: 1m
    input_series:
      - series: 'dlqd_alerts_firing{job="dlqd", instance="a", source="main", rule="source_down", severity="warning"}'
        values: 1x5
    alert_rule_test:
      - alertname: DlqAlertFiring
        eval_time: 1m
        exp_alerts:
          - exp_labels: { source: main, family: source_down, severity: warning }
            exp_annotations:
              summary: dlqd has an alert.
              description: dlqd's source_down alert fires for main.
              runbook: docs/runbook.md#dlqalertfiring

  - name: a halted replay fires until it is resumed
    interval: 1m
    input_series:
      - series: 'dlqd_replays_halted{job="dlqd", instance="a", source="main"}'
        values: 0x4 1x4 0x5
      - series: 'dlqd_replays_halted{job="dlqd", instance="b", source="main"}'
        values: 0x15
    alert_rule_test:
      - alertname: DlqReplayHalted
        eval_time: 4m
        exp_alerts: []
      - alertname: DlqReplayHalted
        eval_time: 5m
        exp_alerts:
          - exp_labels: { source: main, severity: warning }
            exp_annotations:
              summary: A replay has halted.
              description: A replay on main has halted, and waits for someone to resume or cancel it.
              runbook: docs/runbook.md#dlqreplayhalted
      - alertname: DlqReplayHalted
        eval_time: 12m
        exp_alerts: []

  - name: a policy fires when it gives up, and not while it waits to try again
    interval: 1m
    input_series:
      - series: 'dlqd_recovery_queues{job="dlqd", instance="a", policy="after-outage", state="waiting"}'
        values: 3x4 0x5
      - series: 'dlqd_recovery_queues{job="dlqd", instance="a", policy="after-outage", state="gave_up"}'
        values: 0x4 3x5
    alert_rule_test:
      - alertname: DlqPolicyGaveUp
        eval_time: 4m
        exp_alerts: []
      - alertname: DlqPolicyGaveUp
        eval_time: 5m
        exp_alerts:
          - exp_labels: { policy: after-outage, severity: warning }
            exp_annotations:
              summary: A replay policy has given up.
              description: The policy after-outage could not replay all the dead letters of an incident.
              runbook: docs/runbook.md#dlqpolicygaveup
