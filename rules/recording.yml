# Rates, ratios and quantiles of dlqd's series. docs/metrics.md explains the patterns:
#
# - `x and count_over_time(x) < count_over_time(dlqd_ledger_writable)` finds a series that began within the window. All
#   of its value is new, which increase() cannot see. dlqd_ledger_writable is in every scrape and has no label of its own.
# - `max by` counts once what both of a redundant pair saw, and only then are series added up.
groups:
  - name: dlqd.recording
    rules:
      # An instance that was blind at either end of the window has counted too little, or is catching up.
      - record: instance_source:dlqd_source_up:interrupted5m
        expr: min_over_time(dlqd_source_up[5m]) == 0 unless dlqd_source_up * dlqd_source_up offset 5m == 1

      # At the cap on labels, an idle job type's total moves to `other`. That is no inflow.
      - record: instance_job_type:dlqd_dead_letters:unfolded5m
        expr: |
          dlqd_dead_letters_total{job_type="other"}
          - min_over_time(dlqd_dead_letters_total{job_type="other"}[5m])
            * (
              count_over_time(dlqd_dead_letters_total{job_type="other"}[5m])
              >= bool ignoring (source, queue, job_type) group_left count_over_time(dlqd_ledger_writable[5m])
            )
          - ignoring (job_type) group_left
            sum without (job_type) (last_over_time(dlqd_dead_letters_total[5m]) unless dlqd_dead_letters_total)

      - record: job_type:dlqd_dead_letters:increase5m
        expr: |
          max by (source, queue, job_type) (
            (
              clamp_min(instance_job_type:dlqd_dead_letters:unfolded5m, 0)
              or
              dlqd_dead_letters_total and count_over_time(dlqd_dead_letters_total[5m])
                < ignoring (source, queue, job_type) group_left count_over_time(dlqd_ledger_writable[5m])
              or
              increase(dlqd_dead_letters_total[5m])
            )
            unless on (instance, source) instance_source:dlqd_source_up:interrupted5m
          )

      - record: job_type:dlqd_dead_letters:rate5m
        expr: job_type:dlqd_dead_letters:increase5m / 300

      - record: queue:dlqd_dead_letters:rate5m
        expr: sum by (source, queue) (job_type:dlqd_dead_letters:rate5m)

      # A cause whose nature was changed by a rule is not a new series.
      - record: cause:dlqd_errors:rate5m
        expr: |
          max by (source, queue, job_type, cause, nature) (
            (
              dlqd_errors_total and ignoring (nature) sum without (nature) (count_over_time(dlqd_errors_total[5m]))
                < ignoring (source, queue, job_type, cause) group_left count_over_time(dlqd_ledger_writable[5m])
              or
              increase(dlqd_errors_total[5m])
            )
            unless on (instance, source) instance_source:dlqd_source_up:interrupted5m
          ) / 300

      - record: queue:dlqd_repeat_dead_letters:ratio_rate5m
        expr: |
          clamp_max(
            max by (source, queue) (
              (
                dlqd_repeat_dead_letters_total and count_over_time(dlqd_repeat_dead_letters_total[5m])
                  < ignoring (source, queue) group_left count_over_time(dlqd_ledger_writable[5m])
                or
                increase(dlqd_repeat_dead_letters_total[5m])
              )
              unless on (instance, source) instance_source:dlqd_source_up:interrupted5m
            ) / 300
            / (queue:dlqd_dead_letters:rate5m > 0),
            1
          )

      - record: job_type_outcome:dlqd_replays:increase30m
        expr: |
          max by (source, queue, job_type, outcome) (
            dlqd_replays_total and count_over_time(dlqd_replays_total[30m])
              < ignoring (source, queue, job_type, outcome) group_left count_over_time(dlqd_ledger_writable[30m])
            or
            increase(dlqd_replays_total[30m])
          )

      # A replay whose outcome is unknown counts on neither side. With no replay there is no ratio.
      - record: job_type:dlqd_replay_success:ratio_rate30m
        expr: |
          sum by (source, queue, job_type) (job_type_outcome:dlqd_replays:increase30m{outcome="succeeded"})
          / (sum by (source, queue, job_type) (job_type_outcome:dlqd_replays:increase30m{outcome!="unknown"}) > 0)

      - record: queue:dlqd_replay_success:ratio_rate30m
        expr: |
          sum by (source, queue) (job_type_outcome:dlqd_replays:increase30m{outcome="succeeded"})
          / (sum by (source, queue) (job_type_outcome:dlqd_replays:increase30m{outcome!="unknown"}) > 0)

      - record: queue_le:dlqd_time_to_dlq_seconds_bucket:increase30m
        expr: |
          sum by (source, queue, since, le) (
            max by (source, queue, job_type, since, le) (
              dlqd_time_to_dlq_seconds_bucket and count_over_time(dlqd_time_to_dlq_seconds_bucket[30m])
                < ignoring (source, queue, job_type, since, le) group_left count_over_time(dlqd_ledger_writable[30m])
              or
              increase(dlqd_time_to_dlq_seconds_bucket[30m])
            )
          )

      # `>= 0` drops the NaN of a queue that had no dead letter.
      - record: queue:dlqd_time_to_dlq_seconds:p50_30m
        expr: histogram_quantile(0.5, queue_le:dlqd_time_to_dlq_seconds_bucket:increase30m) >= 0

      - record: queue:dlqd_time_to_dlq_seconds:p95_30m
        expr: histogram_quantile(0.95, queue_le:dlqd_time_to_dlq_seconds_bucket:increase30m) >= 0

      - record: queue:dlqd_time_to_dlq_seconds:p99_30m
        expr: histogram_quantile(0.99, queue_le:dlqd_time_to_dlq_seconds_bucket:increase30m) >= 0

      - record: queue:dlqd_depth:max
        expr: max by (source, queue) (dlqd_depth)

      - record: queue:dlqd_oldest_message_age_seconds:max
        expr: max by (source, queue) (dlqd_oldest_message_age_seconds)

  # It reads a day of samples, so it runs less often.
  - name: dlqd.baseline
    interval: 2m
    rules:
      # Divided by the queue's samples, so that the time before a job type's first dead letter counts as none.
      - record: job_type:dlqd_dead_letters:usual5m
        expr: |
          sum_over_time(job_type:dlqd_dead_letters:increase5m[1d] offset 15m)
          / on (source, queue) group_left count_over_time(queue:dlqd_dead_letters:rate5m[1d] offset 15m)
