rule_files:
  - ../health.yml
tests:
  - name: the only dlqd stops
    interval: 1m
    input_series:
      - series: 'dlqd_build_info{job="dlqd", instance="a", version="1"}'
        values: 1x9 stale
      - series: 'dlqd_source_up{job="dlqd", instance="a", source="main"}'
        values: 1x9 stale
      - series: 'up{job="dlqd", instance="a"}'
        values: 1x9 0x20
    alert_rule_test:
      - alertname: DlqdDown
        eval_time: 12m
        exp_alerts: []
      - alertname: DlqdDown
        eval_time: 13m
        exp_alerts:
          - exp_labels: { severity: critical }
            exp_annotations:
              summary: No dlqd is running.
              description: Prometheus cannot scrape any dlqd, so no dead letter queue is watched.
              runbook: docs/runbook.md#dlqddown
      - alertname: DlqdInstanceDown
        eval_time: 20m
        exp_alerts: []
      - alertname: DlqdSourceUnwatched
        eval_time: 20m
        exp_alerts: []

  - name: one of a pair stops, and nothing pages
    interval: 1m
    input_series:
      - series: 'dlqd_build_info{job="dlqd", instance="a", version="1"}'
        values: 1x30
      - series: 'dlqd_source_up{job="dlqd", instance="a", source="main"}'
        values: 1x30
      - series: 'dlqd_build_info{job="queues", instance="b", version="1"}'
        values: 1x9 stale
      - series: 'dlqd_source_up{job="queues", instance="b", source="main"}'
        values: 1x9 stale
      - series: 'up{job="queues", instance="b"}'
        values: 1x9 0x20
      - series: 'up{job="node", instance="c"}'
        values: 0x30
    alert_rule_test:
      - alertname: DlqdInstanceDown
        eval_time: 14m
        exp_alerts: []
      - alertname: DlqdInstanceDown
        eval_time: 15m
        exp_alerts:
          - exp_labels: { job: queues, instance: b, severity: warning }
            exp_annotations:
              summary: One dlqd is down.
              description: Prometheus cannot scrape dlqd at b, while another dlqd runs.
              runbook: docs/runbook.md#dlqdinstancedown
      - alertname: DlqdDown
        eval_time: 20m
        exp_alerts: []
      - alertname: DlqdSourceUnwatched
        eval_time: 20m
        exp_alerts: []

  - name: one of a pair never started
    interval: 1m
    input_series:
      - series: 'dlqd_build_info{job="dlqd", instance="a", version="1"}'
        values: 1x30
      - series: 'up{job="dlqd", instance="b"}'
        values: 0x30
    alert_rule_test:
      - alertname: DlqdInstanceDown
        eval_time: 5m
        exp_alerts:
          - exp_labels: { job: dlqd, instance: b, severity: warning }
            exp_annotations:
              summary: One dlqd is down.
              description: Prometheus cannot scrape dlqd at b, while another dlqd runs.
              runbook: docs/runbook.md#dlqdinstancedown

  - name: the only watcher of a source stops, and another source is removed on purpose
    interval: 1m
    input_series:
      - series: 'dlqd_build_info{job="dlqd", instance="a", version="1"}'
        values: 1x30
      - series: 'dlqd_source_up{job="dlqd", instance="a", source="main"}'
        values: 1x30
      - series: 'dlqd_source_up{job="dlqd", instance="a", source="retired"}'
        values: 1x9 stale
      - series: 'dlqd_build_info{job="dlqd", instance="b", version="1"}'
        values: 1x9 stale
      - series: 'dlqd_source_up{job="dlqd", instance="b", source="kafka"}'
        values: 1x9 stale
    alert_rule_test:
      - alertname: DlqdSourceUnwatched
        eval_time: 12m
        exp_alerts: []
      - alertname: DlqdSourceUnwatched
        eval_time: 13m
        exp_alerts:
          - exp_labels: { source: kafka, severity: critical }
            exp_annotations:
              summary: No running dlqd watches a source.
              description: Each dlqd that watched kafka is down.
              runbook: docs/runbook.md#dlqdsourceunwatched

  - name: both of a pair are blind, through a failed scrape
    interval: 1m
    input_series:
      - series: 'dlqd_source_up{job="dlqd", instance="a", source="main"}'
        values: 1x9 0x5 stale 0x14
      - series: 'dlqd_source_up{job="dlqd", instance="b", source="main"}'
        values: 1x9 0x5 stale 0x14
    alert_rule_test:
      - alertname: DlqdSourceBlind
        eval_time: 13m
        exp_alerts: []
      - alertname: DlqdSourceBlind
        eval_time: 14m
        exp_alerts:
          - exp_labels: { source: main, severity: critical }
            exp_annotations:
              summary: dlqd cannot see a source.
              description: No dlqd can see main, so its dead letters raise no alert.
              runbook: docs/runbook.md#dlqdsourceblind
      - alertname: DlqdSourceBlind
        eval_time: 17m
        exp_alerts:
          - exp_labels: { source: main, severity: critical }
            exp_annotations:
              summary: dlqd cannot see a source.
              description: No dlqd can see main, so its dead letters raise no alert.
              runbook: docs/runbook.md#dlqdsourceblind
      - alertname: DlqdInstanceBlind
        eval_time: 25m
        exp_alerts: []

  - name: one of a pair is blind, and nothing pages
    interval: 1m
    input_series:
      - series: 'dlqd_source_up{job="dlqd", instance="a", source="main"}'
        values: 1x30
      - series: 'dlqd_source_up{job="dlqd", instance="b", source="main"}'
        values: 1x9 0x20
    alert_rule_test:
      - alertname: DlqdInstanceBlind
        eval_time: 16m
        exp_alerts: []
      - alertname: DlqdInstanceBlind
        eval_time: 17m
        exp_alerts:
          - exp_labels: { job: dlqd, instance: b, source: main, severity: warning }
            exp_annotations:
              summary: One dlqd cannot see a source.
              description: dlqd at b cannot see main, while another dlqd can.
              runbook: docs/runbook.md#dlqdinstanceblind
      - alertname: DlqdSourceBlind
        eval_time: 25m
        exp_alerts: []

  - name: events are missed only if both of a pair missed them
    interval: 1m
    input_series:
      - series: 'dlqd_missed_events_total{job="dlqd", instance="a", source="main", queue="mail"}'
        values: 0x4 7x25
      - series: 'dlqd_missed_events_total{job="dlqd", instance="b", source="main", queue="mail"}'
        values: 0x9 7x20
    alert_rule_test:
      - alertname: DlqdEventsMissed
        eval_time: 9m
        exp_alerts: []
      - alertname: DlqdEventsMissed
        eval_time: 10m
        exp_alerts:
          - exp_labels: { source: main, queue: mail, severity: warning }
            exp_annotations:
              summary: dlqd missed broker events.
              description: No dlqd read all events of mail on main, so its counts may be short.
              runbook: docs/runbook.md#dlqdeventsmissed
      - alertname: DlqdEventsMissed
        eval_time: 30m
        exp_alerts: []

  - name: a receiver is down, and another is only busy
    interval: 1m
    input_series:
      - series: 'dlqd_outbox_waiting{job="dlqd", instance="a", receiver="oncall"}'
        values: 0x9 2x20
      - series: 'dlqd_delivery_failures_total{job="dlqd", instance="a", receiver="oncall", kind="retried"}'
        values: 0x9 1+1x20
      - series: 'dlqd_deliveries_total{job="dlqd", instance="a", receiver="oncall"}'
        values: 4x30
      - series: 'dlqd_outbox_waiting{job="dlqd", instance="a", receiver="busy"}'
        values: 3x30
      - series: 'dlqd_delivery_failures_total{job="dlqd", instance="a", receiver="busy", kind="retried"}'
        values: 0+1x30
      - series: 'dlqd_deliveries_total{job="dlqd", instance="a", receiver="busy"}'
        values: 0+9x30
    alert_rule_test:
      - alertname: DlqdDeliveryFailing
        eval_time: 14m
        exp_alerts: []
      - alertname: DlqdDeliveryFailing
        eval_time: 15m
        exp_alerts:
          - exp_labels: { job: dlqd, instance: a, receiver: oncall, severity: critical }
            exp_annotations:
              summary: dlqd cannot deliver its alerts.
              description: Notices for the receiver oncall are waiting in dlqd at a.
              runbook: docs/runbook.md#dlqddeliveryfailing

  - name: a receiver refuses a notice
    interval: 1m
    input_series:
      - series: 'dlqd_delivery_failures_total{job="dlqd", instance="a", receiver="oncall", kind="refused"}'
        values: 0x39 1x40
    alert_rule_test:
      - alertname: DlqdDeliveryRefused
        eval_time: 39m
        exp_alerts: []
      - alertname: DlqdDeliveryRefused
        eval_time: 40m
        exp_alerts:
          - exp_labels: { job: dlqd, instance: a, receiver: oncall, severity: critical }
            exp_annotations:
              summary: A receiver refused dlqd's alerts for good.
              description: The receiver oncall refused notices from dlqd at a. They will not be sent again.
              runbook: docs/runbook.md#dlqddeliveryrefused
      - alertname: DlqdDeliveryRefused
        eval_time: 71m
        exp_alerts: []

  - name: a receiver refuses a notice before the first scrape
    interval: 1m
    input_series:
      - series: 'dlqd_delivery_failures_total{job="dlqd", instance="a", receiver="oncall", kind="refused"}'
        values: 1x40
    alert_rule_test:
      - alertname: DlqdDeliveryRefused
        eval_time: 0m
        exp_alerts:
          - exp_labels: { job: dlqd, instance: a, receiver: oncall, severity: critical }
            exp_annotations:
              summary: A receiver refused dlqd's alerts for good.
              description: The receiver oncall refused notices from dlqd at a. They will not be sent again.
              runbook: docs/runbook.md#dlqddeliveryrefused
      - alertname: DlqdDeliveryRefused
        eval_time: 31m
        exp_alerts: []

  - name: the disk fills and a reload fails
    interval: 1m
    input_series:
      - series: 'dlqd_ledger_writable{job="dlqd", instance="a"}'
        values: 1x9 0x20
      - series: 'dlqd_config_reload_successful{job="dlqd", instance="a"}'
        values: 1x9 0x20
    alert_rule_test:
      - alertname: DlqdLedgerUnwritable
        eval_time: 13m
        exp_alerts: []
      - alertname: DlqdLedgerUnwritable
        eval_time: 14m
        exp_alerts:
          - exp_labels: { job: dlqd, instance: a, severity: critical }
            exp_annotations:
              summary: dlqd cannot write its ledger.
              description: dlqd at a holds its latest changes only in memory.
              runbook: docs/runbook.md#dlqdledgerunwritable
      - alertname: DlqdConfigReloadFailed
        eval_time: 16m
        exp_alerts: []
      - alertname: DlqdConfigReloadFailed
        eval_time: 17m
        exp_alerts:
          - exp_labels: { job: dlqd, instance: a, severity: warning }
            exp_annotations:
              summary: dlqd refused its new config.
              description: dlqd at a runs on its old config, and would not start on the new one.
              runbook: docs/runbook.md#dlqdconfigreloadfailed
