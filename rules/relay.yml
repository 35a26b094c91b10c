# Passes dlqd's own alerts to Alertmanager, for when dlqd may not reach Alertmanager itself.
# Leave this file out if dlqd has an `alertmanager` receiver, which is quicker and names the job type and cause.
groups:
  - name: dlqd.relay
    rules:
      # The severity is dlqd's. A spike that becomes a regression of the same severity stays one alert.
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

      - alert: DlqReplayHalted
        expr: max by (source) (max_over_time(dlqd_replays_halted[2m])) > 0
        labels:
          severity: warning
        annotations:
          summary: A replay has halted.
          description: A replay on {{ $labels.source }} has halted, and waits for someone to resume or cancel it.
          runbook: docs/runbook.md#dlqreplayhalted

      - alert: DlqPolicyGaveUp
        expr: max by (policy) (max_over_time(dlqd_recovery_queues{state="gave_up"}[2m])) > 0
        labels:
          severity: warning
        annotations:
          summary: A replay policy has given up.
          description: The policy {{ $labels.policy }} could not replay all the dead letters of an incident.
          runbook: docs/runbook.md#dlqpolicygaveup
