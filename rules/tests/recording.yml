rule_files:
  - ../recording.yml
tests:
  - name: a redundant pair counts once, whatever each had counted before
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
        values: 1000+60x30
      - series: 'dlqd_dead_letters_total{job="dlqd", instance="b", source="main", queue="mail", job_type="send"}'
        values: 7+60x30
      - series: 'dlqd_dead_letters_total{job="dlqd", instance="a", source="main", queue="mail", job_type="bill"}'
        values: 0+30x30
      - series: 'dlqd_dead_letters_total{job="dlqd", instance="b", source="main", queue="mail", job_type="bill"}'
        values: 5+30x30
      - series: 'dlqd_errors_total{job="dlqd", instance="a", source="main", queue="mail", job_type="send", cause="c1", nature="unknown"}'
        values: 1000+60x30
      - series: 'dlqd_errors_total{job="dlqd", instance="b", source="main", queue="mail", job_type="send", cause="c1", nature="unknown"}'
        values: 7+60x30
      - series: 'dlqd_repeat_dead_letters_total{job="dlqd", instance="a", source="main", queue="mail"}'
        values: 900+45x30
      - series: 'dlqd_repeat_dead_letters_total{job="dlqd", instance="b", source="main", queue="mail"}'
        values: 0+45x30
      - series: 'dlqd_depth{job="dlqd", instance="a", source="main", queue="mail"}'
        values: 40x30
      - series: 'dlqd_depth{job="dlqd", instance="b", source="main", queue="mail"}'
        values: 40x30
      - series: 'dlqd_oldest_message_age_seconds{job="dlqd", instance="a", source="main", queue="mail"}'
        values: 0+60x30
      - series: 'dlqd_oldest_message_age_seconds{job="dlqd", instance="b", source="main", queue="mail"}'
        values: 0+60x30
    promql_expr_test:
      - expr: job_type:dlqd_dead_letters:rate5m
        eval_time: 20m
        exp_samples:
          - labels: 'job_type:dlqd_dead_letters:rate5m{source="main", queue="mail", job_type="send"}'
            value: 1
          - labels: 'job_type:dlqd_dead_letters:rate5m{source="main", queue="mail", job_type="bill"}'
            value: 0.5
      - expr: queue:dlqd_dead_letters:rate5m
        eval_time: 20m
        exp_samples:
          - labels: 'queue:dlqd_dead_letters:rate5m{source="main", queue="mail"}'
            value: 1.5
      - expr: cause:dlqd_errors:rate5m
        eval_time: 20m
        exp_samples:
          - labels: 'cause:dlqd_errors:rate5m{source="main", queue="mail", job_type="send", cause="c1", nature="unknown"}'
            value: 1
      - expr: queue:dlqd_repeat_dead_letters:ratio_rate5m
        eval_time: 20m
        exp_samples:
          - labels: 'queue:dlqd_repeat_dead_letters:ratio_rate5m{source="main", queue="mail"}'
            value: 0.5
      - expr: queue:dlqd_depth:max
        eval_time: 20m
        exp_samples:
          - labels: 'queue:dlqd_depth:max{source="main", queue="mail"}'
            value: 40
      - expr: queue:dlqd_oldest_message_age_seconds:max
        eval_time: 20m
        exp_samples:
          - labels: 'queue:dlqd_oldest_message_age_seconds:max{source="main", queue="mail"}'
            value: 1200

  - name: instances that share out the queues add up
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
        values: 0+60x30
      - series: 'dlqd_dead_letters_total{job="dlqd", instance="b", source="main", queue="billing", job_type="send"}'
        values: 0+120x30
    promql_expr_test:
      - expr: sum(queue:dlqd_dead_letters:rate5m)
        eval_time: 20m
        exp_samples:
          - labels: '{}'
            value: 3

  - name: a job type's first dead letters are seen, once, on a pair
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
        values: _x10 3x20
      - series: 'dlqd_dead_letters_total{job="dlqd", instance="b", source="main", queue="mail", job_type="send"}'
        values: _x10 3x20
      - series: 'dlqd_errors_total{job="dlqd", instance="a", source="main", queue="mail", job_type="send", cause="c1", nature="unknown"}'
        values: _x10 3x20
      - series: 'dlqd_errors_total{job="dlqd", instance="b", source="main", queue="mail", job_type="send", cause="c1", nature="unknown"}'
        values: _x10 3x20
    promql_expr_test:
      - expr: job_type:dlqd_dead_letters:increase5m
        eval_time: 9m
        exp_samples: []
      - expr: job_type:dlqd_dead_letters:increase5m
        eval_time: 10m
        exp_samples:
          - labels: 'job_type:dlqd_dead_letters:increase5m{source="main", queue="mail", job_type="send"}'
            value: 3
      - expr: job_type:dlqd_dead_letters:increase5m
        eval_time: 14m
        exp_samples:
          - labels: 'job_type:dlqd_dead_letters:increase5m{source="main", queue="mail", job_type="send"}'
            value: 3
      - expr: job_type:dlqd_dead_letters:increase5m
        eval_time: 16m
        exp_samples:
          - labels: 'job_type:dlqd_dead_letters:increase5m{source="main", queue="mail", job_type="send"}'
            value: 0
      - expr: cause:dlqd_errors:rate5m
        eval_time: 10m
        exp_samples:
          - labels: 'cause:dlqd_errors:rate5m{source="main", queue="mail", job_type="send", cause="c1", nature="unknown"}'
            value: 0.01

  - name: old totals are no inflow when an instance is first scraped
    interval: 1m
    input_series:
      - series: 'dlqd_ledger_writable{job="dlqd", instance="a"}'
        values: _x10 1x20
      - series: 'dlqd_source_up{job="dlqd", instance="a", source="main"}'
        values: _x10 1x20
      - series: 'dlqd_dead_letters_total{job="dlqd", instance="a", source="main", queue="mail", job_type="send"}'
        values: _x10 5000x20
    promql_expr_test:
      - expr: job_type:dlqd_dead_letters:increase5m
        eval_time: 10m
        exp_samples: []
      - expr: job_type:dlqd_dead_letters:increase5m
        eval_time: 11m
        exp_samples:
          - labels: 'job_type:dlqd_dead_letters:increase5m{source="main", queue="mail", job_type="send"}'
            value: 0

  - name: old totals are no inflow after a long stop
    interval: 1m
    input_series:
      - series: 'dlqd_ledger_writable{job="dlqd", instance="a"}'
        values: 1x5 stale _x14 1x9
      - series: 'dlqd_source_up{job="dlqd", instance="a", source="main"}'
        values: 1x5 stale _x14 1x9
      - series: 'dlqd_dead_letters_total{job="dlqd", instance="a", source="main", queue="mail", job_type="send"}'
        values: 5000x5 stale _x14 5400x9
    promql_expr_test:
      - expr: job_type:dlqd_dead_letters:increase5m
        eval_time: 21m
        exp_samples: []
      - expr: job_type:dlqd_dead_letters:increase5m
        eval_time: 22m
        exp_samples:
          - labels: 'job_type:dlqd_dead_letters:increase5m{source="main", queue="mail", job_type="send"}'
            value: 0

  - name: a new nature does not make a cause's total new
    interval: 1m
    input_series:
      - series: 'dlqd_ledger_writable{job="dlqd", instance="a"}'
        values: 1x30
      - series: 'dlqd_source_up{job="dlqd", instance="a", source="main"}'
        values: 1x30
      - series: 'dlqd_errors_total{job="dlqd", instance="a", source="main", queue="mail", job_type="send", cause="c1", nature="unknown"}'
        values: 500x9 stale
      - series: 'dlqd_errors_total{job="dlqd", instance="a", source="main", queue="mail", job_type="send", cause="c1", nature="transient"}'
        values: _x10 500x20
    promql_expr_test:
      - expr: sum(cause:dlqd_errors:rate5m)
        eval_time: 12m
        exp_samples:
          - labels: '{}'
            value: 0

  - name: a job type that is folded into other is no inflow
    interval: 1m
    input_series:
      - series: 'dlqd_ledger_writable{job="dlqd", instance="a"}'
        values: 1x30
      - series: 'dlqd_source_up{job="dlqd", instance="a", source="main"}'
        values: 1x30
      - series: 'dlqd_dead_letters_total{job="dlqd", instance="a", source="main", queue="mail", job_type="send"}'
        values: 500x9 stale
      - series: 'dlqd_dead_letters_total{job="dlqd", instance="a", source="main", queue="mail", job_type="other"}'
        values: 10x9 510 512x19
      - series: 'dlqd_dead_letters_total{job="dlqd", instance="a", source="main", queue="billing", job_type="send"}'
        values: 80x9 stale
      - series: 'dlqd_dead_letters_total{job="dlqd", instance="a", source="main", queue="billing", job_type="other"}'
        values: _x10 80x20
    promql_expr_test:
      - expr: sum by (queue) (job_type:dlqd_dead_letters:increase5m)
        eval_time: 12m
        exp_samples:
          - labels: '{queue="mail"}'
            value: 2
          - labels: '{queue="billing"}'
            value: 0

  - name: the survivor of a pair gives the rate
    interval: 1m
    input_series:
      - series: 'dlqd_ledger_writable{job="dlqd", instance="a"}'
        values: 1x30
      - series: 'dlqd_source_up{job="dlqd", instance="a", source="main"}'
        values: 1x30
      - series: 'dlqd_ledger_writable{job="dlqd", instance="b"}'
        values: 1x10 stale
      - series: 'dlqd_source_up{job="dlqd", instance="b", source="main"}'
        values: 1x10 stale
      - series: 'dlqd_dead_letters_total{job="dlqd", instance="a", source="main", queue="mail", job_type="send"}'
        values: 0+60x30
      - series: 'dlqd_dead_letters_total{job="dlqd", instance="b", source="main", queue="mail", job_type="send"}'
        values: 0+60x10 stale
    promql_expr_test:
      - expr: job_type:dlqd_dead_letters:increase5m
        eval_time: 12m
        exp_samples:
          - labels: 'job_type:dlqd_dead_letters:increase5m{source="main", queue="mail", job_type="send"}'
            value: 300
      - expr: job_type:dlqd_dead_letters:increase5m
        eval_time: 20m
        exp_samples:
          - labels: 'job_type:dlqd_dead_letters:increase5m{source="main", queue="mail", job_type="send"}'
            value: 300

  - name: one of a pair that catches up is no burst
    interval: 1m
    input_series:
      - series: 'dlqd_ledger_writable{job="dlqd", instance="a"}'
        values: 1x30
      - series: 'dlqd_source_up{job="dlqd", instance="a", source="main"}'
        values: 1x30
      - series: 'dlqd_ledger_writable{job="dlqd", instance="b"}'
        values: 1x30
      - series: 'dlqd_source_up{job="dlqd", instance="b", source="main"}'
        values: 0x19 1x10
      - series: 'dlqd_dead_letters_total{job="dlqd", instance="a", source="main", queue="mail", job_type="send"}'
        values: 0+60x30
      - series: 'dlqd_dead_letters_total{job="dlqd", instance="b", source="main", queue="mail", job_type="send"}'
        values: 0x19 1200+60x10
    promql_expr_test:
      - expr: job_type:dlqd_dead_letters:increase5m
        eval_time: 21m
        exp_samples:
          - labels: 'job_type:dlqd_dead_letters:increase5m{source="main", queue="mail", job_type="send"}'
            value: 300
      - expr: job_type:dlqd_dead_letters:increase5m
        eval_time: 24m
        exp_samples:
          - labels: 'job_type:dlqd_dead_letters:increase5m{source="main", queue="mail", job_type="send"}'
            value: 300
      - expr: job_type:dlqd_dead_letters:increase5m
        eval_time: 25m
        exp_samples:
          - labels: 'job_type:dlqd_dead_letters:increase5m{source="main", queue="mail", job_type="send"}'
            value: 300

  - name: a blind daemon has no rate, rather than a rate of zero
    interval: 1m
    input_series:
      - series: 'dlqd_ledger_writable{job="dlqd", instance="a"}'
        values: 1x30
      - series: 'dlqd_source_up{job="dlqd", instance="a", source="main"}'
        values: 1x4 0x14 1x10
      - series: 'dlqd_dead_letters_total{job="dlqd", instance="a", source="main", queue="mail", job_type="send"}'
        values: 0+60x4 240x14 1200+60x10
    promql_expr_test:
      - expr: job_type:dlqd_dead_letters:increase5m
        eval_time: 15m
        exp_samples: []
      - expr: job_type:dlqd_dead_letters:increase5m
        eval_time: 22m
        exp_samples: []
      - expr: job_type:dlqd_dead_letters:increase5m
        eval_time: 25m
        exp_samples:
          - labels: 'job_type:dlqd_dead_letters:increase5m{source="main", queue="mail", job_type="send"}'
            value: 300

  - name: a short interruption loses no rate
    interval: 1m
    input_series:
      - series: 'dlqd_ledger_writable{job="dlqd", instance="a"}'
        values: 1x30
      - series: 'dlqd_source_up{job="dlqd", instance="a", source="main"}'
        values: 1x9 0 1x19
      - series: 'dlqd_dead_letters_total{job="dlqd", instance="a", source="main", queue="mail", job_type="send"}'
        values: 0+60x9 540 660+60x19
    promql_expr_test:
      - expr: job_type:dlqd_dead_letters:increase5m
        eval_time: 12m
        exp_samples:
          - labels: 'job_type:dlqd_dead_letters:increase5m{source="main", queue="mail", job_type="send"}'
            value: 300

  - name: replay success leaves out unknown outcomes, and sees a first replay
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
        values: _x10 3x20
      - series: 'dlqd_replays_total{job="dlqd", instance="a", source="main", queue="mail", job_type="send", outcome="failed"}'
        values: _x10 1x20
      - series: 'dlqd_replays_total{job="dlqd", instance="a", source="main", queue="mail", job_type="send", outcome="unknown"}'
        values: _x10 9x20
      - series: 'dlqd_replays_total{job="dlqd", instance="b", source="main", queue="mail", job_type="send", outcome="succeeded"}'
        values: _x10 3x20
      - series: 'dlqd_replays_total{job="dlqd", instance="b", source="main", queue="mail", job_type="send", outcome="failed"}'
        values: _x10 1x20
      - series: 'dlqd_replays_total{job="dlqd", instance="b", source="main", queue="mail", job_type="send", outcome="unknown"}'
        values: _x10 9x20
      - series: 'dlqd_replays_total{job="dlqd", instance="a", source="main", queue="mail", job_type="bill", outcome="failed"}'
        values: _x10 4x20
      - series: 'dlqd_replays_total{job="dlqd", instance="a", source="main", queue="mail", job_type="bill", outcome="succeeded"}'
        values: _x10 0x20
    promql_expr_test:
      - expr: job_type:dlqd_replay_success:ratio_rate30m
        eval_time: 15m
        exp_samples:
          - labels: 'job_type:dlqd_replay_success:ratio_rate30m{source="main", queue="mail", job_type="send"}'
            value: 0.75
          - labels: 'job_type:dlqd_replay_success:ratio_rate30m{source="main", queue="mail", job_type="bill"}'
            value: 0
      - expr: queue:dlqd_replay_success:ratio_rate30m
        eval_time: 15m
        exp_samples:
          - labels: 'queue:dlqd_replay_success:ratio_rate30m{source="main", queue="mail"}'
            value: 0.375

  - name: a quiet queue has no ratio and no quantile
    interval: 1m
    input_series:
      - series: 'dlqd_ledger_writable{job="dlqd", instance="a"}'
        values: 1x30
      - series: 'dlqd_source_up{job="dlqd", instance="a", source="main"}'
        values: 1x30
      - series: 'dlqd_dead_letters_total{job="dlqd", instance="a", source="main", queue="mail", job_type="send"}'
        values: 9x30
      - series: 'dlqd_repeat_dead_letters_total{job="dlqd", instance="a", source="main", queue="mail"}'
        values: 8x30
      - series: 'dlqd_replays_total{job="dlqd", instance="a", source="main", queue="mail", job_type="send", outcome="succeeded"}'
        values: 4x30
      - series: 'dlqd_replays_total{job="dlqd", instance="a", source="main", queue="mail", job_type="send", outcome="failed"}'
        values: 1x30
      - series: 'dlqd_time_to_dlq_seconds_bucket{job="dlqd", instance="a", source="main", queue="mail", job_type="send", since="first_failure", le="1"}'
        values: 9x30
      - series: 'dlqd_time_to_dlq_seconds_bucket{job="dlqd", instance="a", source="main", queue="mail", job_type="send", since="first_failure", le="+Inf"}'
        values: 9x30
    promql_expr_test:
      - expr: queue:dlqd_dead_letters:rate5m
        eval_time: 20m
        exp_samples:
          - labels: 'queue:dlqd_dead_letters:rate5m{source="main", queue="mail"}'
            value: 0
      - expr: queue:dlqd_repeat_dead_letters:ratio_rate5m
        eval_time: 20m
        exp_samples: []
      - expr: queue:dlqd_replay_success:ratio_rate30m
        eval_time: 20m
        exp_samples: []
      - expr: queue:dlqd_time_to_dlq_seconds:p50_30m
        eval_time: 20m
        exp_samples: []

  - name: quantiles of a pair's first dead letters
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
      - series: 'dlqd_time_to_dlq_seconds_bucket{job="dlqd", instance="a", source="main", queue="mail", job_type="send", since="first_failure", le="1"}'
        values: _x10 50x20
      - series: 'dlqd_time_to_dlq_seconds_bucket{job="dlqd", instance="a", source="main", queue="mail", job_type="send", since="first_failure", le="5"}'
        values: _x10 95x20
      - series: 'dlqd_time_to_dlq_seconds_bucket{job="dlqd", instance="a", source="main", queue="mail", job_type="send", since="first_failure", le="15"}'
        values: _x10 99x20
      - series: 'dlqd_time_to_dlq_seconds_bucket{job="dlqd", instance="a", source="main", queue="mail", job_type="send", since="first_failure", le="30"}'
        values: _x10 100x20
      - series: 'dlqd_time_to_dlq_seconds_bucket{job="dlqd", instance="a", source="main", queue="mail", job_type="send", since="first_failure", le="+Inf"}'
        values: _x10 100x20
      - series: 'dlqd_time_to_dlq_seconds_bucket{job="dlqd", instance="b", source="main", queue="mail", job_type="send", since="first_failure", le="1"}'
        values: _x10 50x20
      - series: 'dlqd_time_to_dlq_seconds_bucket{job="dlqd", instance="b", source="main", queue="mail", job_type="send", since="first_failure", le="5"}'
        values: _x10 95x20
      - series: 'dlqd_time_to_dlq_seconds_bucket{job="dlqd", instance="b", source="main", queue="mail", job_type="send", since="first_failure", le="15"}'
        values: _x10 99x20
      - series: 'dlqd_time_to_dlq_seconds_bucket{job="dlqd", instance="b", source="main", queue="mail", job_type="send", since="first_failure", le="30"}'
        values: _x10 100x20
      - series: 'dlqd_time_to_dlq_seconds_bucket{job="dlqd", instance="b", source="main", queue="mail", job_type="send", since="first_failure", le="+Inf"}'
        values: _x10 100x20
    promql_expr_test:
      - expr: queue:dlqd_time_to_dlq_seconds:p50_30m
        eval_time: 15m
        exp_samples:
          - labels: 'queue:dlqd_time_to_dlq_seconds:p50_30m{source="main", queue="mail", since="first_failure"}'
            value: 1
      - expr: queue:dlqd_time_to_dlq_seconds:p95_30m
        eval_time: 15m
        exp_samples:
          - labels: 'queue:dlqd_time_to_dlq_seconds:p95_30m{source="main", queue="mail", since="first_failure"}'
            value: 5
      - expr: queue:dlqd_time_to_dlq_seconds:p99_30m
        eval_time: 15m
        exp_samples:
          - labels: 'queue:dlqd_time_to_dlq_seconds:p99_30m{source="main", queue="mail", since="first_failure"}'
            value: 15
