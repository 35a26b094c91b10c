# Alerts on the queues that Prometheus decides by itself. None is critical. They need recording.yml.
groups:
  - name: dlqd.queues
    rules:
      # All that the job type ever had came within the window.
      - alert: DlqFirstDeadLetter
        expr: |
          job_type:dlqd_dead_letters:increase5m > 0
          >= max by (source, queue, job_type) (dlqd_dead_letters_total)
        labels:
          severity: info
        annotations:
          summary: A job type had its first dead letter.
          description: "{{ $labels.job_type }} in {{ $labels.queue }} on {{ $labels.source }} had no dead letter until now."
          runbook: docs/runbook.md#dlqfirstdeadletter

      # Until a source has half an hour of history, a steady flow cannot be told from a flood.
      - alert: DlqInflowHigh
        expr: |
          job_type:dlqd_dead_letters:increase5m >= 20
          unless job_type:dlqd_dead_letters:increase5m <= 5 * job_type:dlqd_dead_letters:usual5m
          and on (source) max_over_time(dlqd_source_up[1d] offset 30m) == 1
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: Dead letters arrive at over five times the usual rate.
          description: '{{ $labels.job_type }} in {{ $labels.queue }} on {{ $labels.source }} had {{ $value | printf "%.0f" }} dead letters in 5 minutes.'
          runbook: docs/runbook.md#dlqinflowhigh

      - alert: DlqReplaysFailing
        expr: |
          job_type:dlqd_replay_success:ratio_rate30m < 0.5
          and sum by (source, queue, job_type) (job_type_outcome:dlqd_replays:increase30m{outcome!="unknown"}) >= 10
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: Most replays fail again.
          description: "{{ $value | humanizePercentage }} of the replays of {{ $labels.job_type }} in {{ $labels.queue }} on {{ $labels.source }} succeeded in 30 minutes."
          runbook: docs/runbook.md#dlqreplaysfailing

      - alert: DlqThrottledForLong
        expr: min by (source, queue, job_type) (min_over_time(dlqd_throttle_admit_ratio[2m])) < 1
        for: 1h
        labels:
          severity: warning
        annotations:
          summary: Producers have been throttled for an hour.
          description: Producers are told to let through {{ $value | humanizePercentage }} of {{ $labels.job_type }} in {{ $labels.queue }} on {{ $labels.source }}.
          runbook: docs/runbook.md#dlqthrottledforlong

      # The series is absent while dlqd cannot tell who obeys. Of a redundant pair, producers listen to only one.
      - alert: DlqThrottleIgnored
        expr: max by (source, queue, job_type) (max_over_time(dlqd_throttle_producers[2m])) == 0
        for: 5m
        labels:
          severity: info
        annotations:
          summary: No producer obeys a throttle.
          description: No producer listens to the throttle of {{ $labels.job_type }} in {{ $labels.queue }} on {{ $labels.source }}.
          runbook: docs/runbook.md#dlqthrottleignored

      - alert: DlqJobsRefused
        expr: sum by (source, queue, job_type) (increase(dlqd_throttle_jobs_total{outcome="refused"}[5m])) > 0
        labels:
          severity: warning
        annotations:
          summary: Producers refuse jobs because of a throttle.
          description: Producers have refused jobs of {{ $labels.job_type }} in {{ $labels.queue }} on {{ $labels.source }} in the last 5 minutes.
          runbook: docs/runbook.md#dlqjobsrefused

      - alert: DlqUnsafeSetting
        expr: max by (source, queue, check) (max_over_time(dlqd_audit_findings{level="loss"}[2m])) > 0
        for: 15m
        labels:
          severity: info
        annotations:
          summary: A broker setting loses dead letters.
          description: "{{ $labels.queue }} on {{ $labels.source }} fails the check {{ $labels.check }}."
          runbook: docs/runbook.md#dlqunsafesetting
