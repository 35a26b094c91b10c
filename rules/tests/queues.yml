rule_files:
  - ../recording.yml
  - ../queues.yml
group_eval_order: [dlqd.recording, dlqd.baseline, dlqd.queues]
tests:
  - name: a job type's first ever dead letter fires once on a pair
    interval: 1m
    input_series:
      - series: 'dlqd_ledger_writable{job="dlqd", instance="a"}'
        values: 1x30
      - series: 'dlqd_source_up{job="dlqd", instance="a", source="main"}'
        values: 1x30
      - series: 'dlqd_ledger_writable{job="dlqd", instance="b"}'
        values: 1x30
      - series: 'dlqd_source_up{job="dlqd", instance="b", source="main"}'
        values: 1x30
      - series: 'dlqd_dead_letters_total{job="dlqd", instance="a", source="main", queue="mail", job_type="send"}'
        values: _x10 1x20
      - series: 'dlqd_dead_letters_total{job="dlqd", instance="b", source="main", queue="mail", job_type="send"}'
        values: _x10 1x20
      - series: 'dlqd_dead_letters_total{job="dlqd", instance="a", source="main", queue="mail", job_type="bill"}'
        values: 4x9 5x20
    alert_rule_test:
      - alertname: DlqFirstDeadLetter
        eval_time: 9m
        exp_alerts: []
      - alertname: DlqFirstDeadLetter
        eval_time: 10m
        exp_alerts:
          - exp_labels: { source: main, queue: mail, job_type: send, severity: info }
            exp_annotations:
              summary: A job type had its first dead letter.
              description: send in mail on main had no dead letter until now.
              runbook: docs/runbook.md#dlqfirstdeadletter
      - alertname: DlqFirstDeadLetter
        eval_time: 16m
        exp_alerts: []

  - name: so does that of a job type which was exported at zero
    interval: 1m
    input_series:
      - series: 'dlqd_ledger_writable{job="dlqd", instance="a"}'
        values: 1x30
      - series: 'dlqd_source_up{job="dlqd", instance="a", source="main"}'
        values: 1x30
      - series: 'dlqd_dead_letters_total{job="dlqd", instance="a", source="main", queue="mail", job_type="send"}'
        values: 0x9 1x20
    alert_rule_test:
      - alertname: DlqFirstDeadLetter
        eval_time: 9m
        exp_alerts: []
      - alertname: DlqFirstDeadLetter
        eval_time: 10m
        exp_alerts:
          - exp_labels: { source: main, queue: mail, job_type: send, severity: info }
            exp_annotations:
              summary: A job type had its first dead letter.
              description: send in mail on main had no dead letter until now.
              runbook: docs/runbook.md#dlqfirstdeadletter

  - name: what is new only to the younger of a pair is no first
    interval: 1m
    input_series:
      - series: 'dlqd_ledger_writable{job="dlqd", instance="a"}'
        values: 1x30
      - series: 'dlqd_source_up{job="dlqd", instance="a", source="main"}'
        values: 1x30
      - series: 'dlqd_ledger_writable{job="dlqd", instance="b"}'
        values: 1x30
      - series: 'dlqd_source_up{job="dlqd", instance="b", source="main"}'
        values: 1x30
      - series: 'dlqd_dead_letters_total{job="dlqd", instance="a", source="main", queue="mail", job_type="send"}'
        values: 4x9 5x20
      - series: 'dlqd_dead_letters_total{job="dlqd", instance="b", source="main", queue="mail", job_type="send"}'
        values: _x10 1x20
    alert_rule_test:
      - alertname: DlqFirstDeadLetter
        eval_time: 10m
        exp_alerts: []

  - name: a flood above a steady flow
    interval: 1m
    input_series:
      - series: 'dlqd_ledger_writable{job="dlqd", instance="a"}'
        values: 1x90
      - series: 'dlqd_source_up{job="dlqd", instance="a", source="main"}'
        values: 1x90
      - series: 'dlqd_ledger_writable{job="dlqd", instance="b"}'
        values: 1x90
      - series: 'dlqd_source_up{job="dlqd", instance="b", source="main"}'
        values: 1x90
      - series: 'dlqd_dead_letters_total{job="dlqd", instance="a", source="main", queue="mail", job_type="send"}'
        values: 0+10x59 890+300x30
      - series: 'dlqd_dead_letters_total{job="dlqd", instance="b", source="main", queue="mail", job_type="send"}'
        values: 0+10x59 890+300x30
    alert_rule_test:
      - alertname: DlqInflowHigh
        eval_time: 61m
        exp_alerts: []
      - alertname: DlqInflowHigh
        eval_time: 62m
        exp_alerts:
          - exp_labels: { source: main, queue: mail, job_type: send, severity: warning }
            exp_annotations:
              summary: Dead letters arrive at over five times the usual rate.
              description: send in mail on main had 920 dead letters in 5 minutes.
              runbook: docs/runbook.md#dlqinflowhigh
      - alertname: DlqInflowHigh
        eval_time: 85m
        exp_alerts:
          - exp_labels: { source: main, queue: mail, job_type: send, severity: warning }
            exp_annotations:
              summary: Dead letters arrive at over five times the usual rate.
              description: send in mail on main had 1500 dead letters in 5 minutes.
              runbook: docs/runbook.md#dlqinflowhigh

  - name: a flood of a job type that never failed before
    interval: 1m
    input_series:
      - series: 'dlqd_ledger_writable{job="dlqd", instance="a"}'
        values: 1x90
      - series: 'dlqd_source_up{job="dlqd", instance="a", source="main"}'
        values: 1x90
      - series: 'dlqd_dead_letters_total{job="dlqd", instance="a", source="main", queue="mail", job_type="unknown"}'
        values: 0x90
      - series: 'dlqd_dead_letters_total{job="dlqd", instance="a", source="main", queue="mail", job_type="send"}'
        values: _x60 30+30x30
    alert_rule_test:
      - alertname: DlqInflowHigh
        eval_time: 61m
        exp_alerts: []
      - alertname: DlqInflowHigh
        eval_time: 62m
        exp_alerts:
          - exp_labels: { source: main, queue: mail, job_type: send, severity: warning }
            exp_annotations:
              summary: Dead letters arrive at over five times the usual rate.
              description: send in mail on main had 90 dead letters in 5 minutes.
              runbook: docs/runbook.md#dlqinflowhigh
      - alertname: DlqInflowHigh
        eval_time: 85m
        exp_alerts:
          - exp_labels: { source: main, queue: mail, job_type: send, severity: warning }
            exp_annotations:
              summary: Dead letters arrive at over five times the usual rate.
              description: send in mail on main had 150 dead letters in 5 minutes.
              runbook: docs/runbook.md#dlqinflowhigh

  - name: a steady flow at first start is no flood
    interval: 1m
    input_series:
      - series: 'dlqd_ledger_writable{job="dlqd", instance="a"}'
        values: 1x90
      - series: 'dlqd_source_up{job="dlqd", instance="a", source="main"}'
        values: 1x90
      - series: 'dlqd_dead_letters_total{job="dlqd", instance="a", source="main", queue="mail", job_type="send"}'
        values: 0+600x90
    alert_rule_test:
      - alertname: DlqInflowHigh
        eval_time: 10m
        exp_alerts: []
      - alertname: DlqInflowHigh
        eval_time: 20m
        exp_alerts: []
      - alertname: DlqInflowHigh
        eval_time: 35m
        exp_alerts: []
      - alertname: DlqInflowHigh
        eval_time: 80m
        exp_alerts: []

  - name: catching up is no flood
    interval: 1m
    input_series:
      - series: 'dlqd_ledger_writable{job="dlqd", instance="a"}'
        values: 1x90
      - series: 'dlqd_source_up{job="dlqd", instance="a", source="main"}'
        values: 1x39 0x29 1x20
      - series: 'dlqd_dead_letters_total{job="dlqd", instance="a", source="main", queue="mail", job_type="send"}'
        values: 0+10x39 390x29 700+10x20
    alert_rule_test:
      - alertname: DlqInflowHigh
        eval_time: 73m
        exp_alerts: []

  - name: most replays fail, in a sample that a pair does not double
    interval: 1m
    input_series:
      - series: 'dlqd_ledger_writable{job="dlqd", instance="a"}'
        values: 1x30
      - series: 'dlqd_source_up{job="dlqd", instance="a", source="main"}'
        values: 1x30
      - series: 'dlqd_ledger_writable{job="dlqd", instance="b"}'
        values: 1x30
      - series: 'dlqd_source_up{job="dlqd", instance="b", source="main"}'
        values: 1x30
      - series: 'dlqd_replays_total{job="dlqd", instance="a", source="main", queue="mail", job_type="send", outcome="succeeded"}'
        values: _x5 2x25
      - series: 'dlqd_replays_total{job="dlqd", instance="a", source="main", queue="mail", job_type="send", outcome="failed"}'
        values: _x5 4x9 8x15
      - series: 'dlqd_replays_total{job="dlqd", instance="b", source="main", queue="mail", job_type="send", outcome="succeeded"}'
        values: _x5 2x25
      - series: 'dlqd_replays_total{job="dlqd", instance="b", source="main", queue="mail", job_type="send", outcome="failed"}'
        values: _x5 4x9 8x15
    alert_rule_test:
      - alertname: DlqReplaysFailing
        eval_time: 16m
        exp_alerts: []
      - alertname: DlqReplaysFailing
        eval_time: 17m
        exp_alerts:
          - exp_labels: { source: main, queue: mail, job_type: send, severity: warning }
            exp_annotations:
              summary: Most replays fail again.
              description: 20% of the replays of send in mail on main succeeded in 30 minutes.
              runbook: docs/runbook.md#dlqreplaysfailing

  - name: a throttle stays for an hour
    interval: 1m
    input_series:
      - series: 'dlqd_throttle_admit_ratio{job="dlqd", instance="a", source="main", queue="mail", job_type="send"}'
        values: 1x9 0.25x70
      - series: 'dlqd_throttle_admit_ratio{job="dlqd", instance="b", source="main", queue="mail", job_type="send"}'
        values: 1x9 0.5x70
    alert_rule_test:
      - alertname: DlqThrottledForLong
        eval_time: 69m
        exp_alerts: []
      - alertname: DlqThrottledForLong
        eval_time: 70m
        exp_alerts:
          - exp_labels: { source: main, queue: mail, job_type: send, severity: warning }
            exp_annotations:
              summary: Producers have been throttled for an hour.
              description: Producers are told to let through 25% of send in mail on main.
              runbook: docs/runbook.md#dlqthrottledforlong

  - name: a throttle with no listener fires, unless producers listen to the other instance of a pair
    interval: 1m
    input_series:
      - series: 'dlqd_throttle_producers{job="dlqd", instance="a", source="main", queue="mail", job_type="send"}'
        values: 0x10
      - series: 'dlqd_throttle_producers{job="dlqd", instance="a", source="main", queue="billing", job_type="charge"}'
        values: 0x10
      - series: 'dlqd_throttle_producers{job="dlqd", instance="b", source="main", queue="billing", job_type="charge"}'
        values: 3x10
    alert_rule_test:
      - alertname: DlqThrottleIgnored
        eval_time: 4m
        exp_alerts: []
      - alertname: DlqThrottleIgnored
        eval_time: 5m
        exp_alerts:
          - exp_labels: { source: main, queue: mail, job_type: send, severity: info }
            exp_annotations:
              summary: No producer obeys a throttle.
              description: No producer listens to the throttle of send in mail on main.
              runbook: docs/runbook.md#dlqthrottleignored

  - name: refused jobs fire, and deferred jobs do not
    interval: 1m
    input_series:
      - series: 'dlqd_throttle_jobs_total{job="dlqd", instance="a", source="main", queue="mail", job_type="send", outcome="refused"}'
        values: 0x4 7x5
      - series: 'dlqd_throttle_jobs_total{job="dlqd", instance="a", source="main", queue="mail", job_type="send", outcome="deferred"}'
        values: 0+100x10
    alert_rule_test:
      - alertname: DlqJobsRefused
        eval_time: 4m
        exp_alerts: []
      - alertname: DlqJobsRefused
        eval_time: 5m
        exp_alerts:
          - exp_labels: { source: main, queue: mail, job_type: send, severity: warning }
            exp_annotations:
              summary: Producers refuse jobs because of a throttle.
              description: Producers have refused jobs of send in mail on main in the last 5 minutes.
              runbook: docs/runbook.md#dlqjobsrefused

  - name: a setting that loses dead letters fires, and advice does not
    interval: 1m
    input_series:
      - series: 'dlqd_audit_findings{job="dlqd", instance="a", source="main", queue="mail", check="removed_on_fail", level="loss"}'
        values: 1x30
      - series: 'dlqd_audit_findings{job="dlqd", instance="b", source="main", queue="mail", check="removed_on_fail", level="loss"}'
        values: 1x30
      - series: 'dlqd_audit_findings{job="dlqd", instance="a", source="main", queue="mail", check="short_stream", level="advice"}'
        values: 1x30
    alert_rule_test:
      - alertname: DlqUnsafeSetting
        eval_time: 14m
        exp_alerts: []
      - alertname: DlqUnsafeSetting
        eval_time: 15m
        exp_alerts:
          - exp_labels: { source: main, queue: mail, check: removed_on_fail, severity: info }
            exp_annotations:
              summary: A broker setting loses dead letters.
              description: mail on main fails the check removed_on_fail.
              runbook: docs/runbook.md#dlqunsafesetting
