# Alerts on dlqd itself, which it cannot be relied on to send. They need no other file.
groups:
  - name: dlqd.health
    rules:
      - alert: DlqdDown
        expr: absent(dlqd_build_info)
        for: 3m
        labels:
          severity: critical
        annotations:
          summary: No dlqd is running.
          description: Prometheus cannot scrape any dlqd, so no dead letter queue is watched.
          runbook: docs/runbook.md#dlqddown

      # A target is known to be dlqd by its job's name, or by what it once exported.
      - alert: DlqdInstanceDown
        expr: |
          (up{job=~".*dlqd.*"} == 0 or up == 0 and on (job, instance) last_over_time(dlqd_build_info[1d]))
          and on () dlqd_build_info
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: One dlqd is down.
          description: Prometheus cannot scrape dlqd at {{ $labels.instance }}, while another dlqd runs.
          runbook: docs/runbook.md#dlqdinstancedown

      # A source that was taken out of a running instance's config does not fire.
      - alert: DlqdSourceUnwatched
        expr: |
          max by (source) (last_over_time(dlqd_source_up[1d]) unless on (job, instance) dlqd_build_info)
          unless on (source) dlqd_source_up
          and on () dlqd_build_info
        for: 3m
        labels:
          severity: critical
        annotations:
          summary: No running dlqd watches a source.
          description: Each dlqd that watched {{ $labels.source }} is down.
          runbook: docs/runbook.md#dlqdsourceunwatched

      # Read over a range, so that one failed scrape does not reset the alert.
      - alert: DlqdSourceBlind
        expr: max by (source) (max_over_time(dlqd_source_up[2m])) == 0
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: dlqd cannot see a source.
          description: No dlqd can see {{ $labels.source }}, so its dead letters raise no alert.
          runbook: docs/runbook.md#dlqdsourceblind

      - alert: DlqdInstanceBlind
        expr: max_over_time(dlqd_source_up[2m]) == 0 and on (source) max_over_time(dlqd_source_up[2m]) == 1
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: One dlqd cannot see a source.
          description: dlqd at {{ $labels.instance }} cannot see {{ $labels.source }}, while another dlqd can.
          runbook: docs/runbook.md#dlqdinstanceblind

      - alert: DlqdEventsMissed
        expr: min by (source, queue) (increase(dlqd_missed_events_total[15m])) > 0
        labels:
          severity: warning
        annotations:
          summary: dlqd missed broker events.
          description: No dlqd read all events of {{ $labels.queue }} on {{ $labels.source }}, so its counts may be short.
          runbook: docs/runbook.md#dlqdeventsmissed

      # Notices also wait for a moment at a healthy receiver, so attempts must be failing too.
      - alert: DlqdDeliveryFailing
        expr: |
          max_over_time(dlqd_outbox_waiting[2m]) > 0
          and ignoring (kind) increase(dlqd_delivery_failures_total{kind="retried"}[15m]) > 0
          unless increase(dlqd_deliveries_total[5m]) > 0
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: dlqd cannot deliver its alerts.
          description: Notices for the receiver {{ $labels.receiver }} are waiting in dlqd at {{ $labels.instance }}.
          runbook: docs/runbook.md#dlqddeliveryfailing

      # The count starts again with the process, and a refusal can come before the first scrape.
      - alert: DlqdDeliveryRefused
        expr: |
          sum without (kind) (
            dlqd_delivery_failures_total{kind="refused"} > 0 unless last_over_time(dlqd_delivery_failures_total[1h] offset 30m)
            or
            increase(dlqd_delivery_failures_total{kind="refused"}[30m]) > 0
          )
        labels:
          severity: critical
        annotations:
          summary: A receiver refused dlqd's alerts for good.
          description: The receiver {{ $labels.receiver }} refused notices from dlqd at {{ $labels.instance }}. They will not be sent again.
          runbook: docs/runbook.md#dlqddeliveryrefused

      - alert: DlqdLedgerUnwritable
        expr: max_over_time(dlqd_ledger_writable[2m]) == 0
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: dlqd cannot write its ledger.
          description: dlqd at {{ $labels.instance }} holds its latest changes only in memory.
          runbook: docs/runbook.md#dlqdledgerunwritable

      - alert: DlqdConfigReloadFailed
        expr: max_over_time(dlqd_config_reload_successful[2m]) == 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: dlqd refused its new config.
          description: dlqd at {{ $labels.instance }} runs on its old config, and would not start on the new one.
          runbook: docs/runbook.md#dlqdconfigreloadfailed
