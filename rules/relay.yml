# Passes dlqd's own alerts to Alertmanager, for when dlqd may not reach Alertmanager itself.
# Leave this file out if dlqd has an `alertmanager` receiver, which is quicker and names the job type and cause.
groups:
  - name: dlqd.relay
    rules:
      # The severity is dlqd's. A spike that turns out to be a regression stays the same alert.
      - alert: DlqAlertFiring
        expr: |
          max by (source, queue, family, severity) (
            label_replace(
              label_replace(max_over_time(dlqd_alerts_firing[2m]) > 0, "family", "$1", "rule", "(.*)"),
              "family", "inflow", "rule", "spike|regression"
            )
          )
        annotations:
          summary: dlqd has an alert.
          description: dlqd's {{ $labels.family }} alert fires for {{ with $labels.queue }}{{ . }} on {{ end }}{{ $labels.source }}.
          runbook: docs/runbook.md#dlqalertfiring
