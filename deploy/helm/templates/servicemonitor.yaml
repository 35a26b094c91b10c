{{- if .Values.serviceMonitor.enabled }}
{{- $monitor := .Values.serviceMonitor }}
{{- if and (include "dlqd.protectsMetrics" .) (not $monitor.tokenSecret.name) }}
  {{- fail "set serviceMonitor.tokenSecret: /metrics needs a token, unless config.http.protect_metrics is false" }}
{{- end }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata: {{- include "dlqd.metadata" (dict "root" . "labels" $monitor.labels) | nindent 2 }}
spec:
  selector:
    matchLabels: {{- include "dlqd.selectorLabels" . | nindent 6 }}
  endpoints:
    - port: http
      path: /metrics
      interval: {{ $monitor.interval }}
      # The operator gives each target a `service` label, which would replace the one on dlqd's series of deploys.
      honorLabels: true
      # The rules and dashboards need an `instance` that stays the same across restarts. A pod's address does not.
      relabelings:
        - action: replace
          sourceLabels: [__meta_kubernetes_namespace, __meta_kubernetes_pod_name]
          separator: /
          targetLabel: instance
      {{- with $monitor.tokenSecret.name }}
      authorization:
        type: Bearer
        credentials:
          name: {{ quote . }}
          key: {{ required "set serviceMonitor.tokenSecret.key to the key with the token" $monitor.tokenSecret.key | quote }}
      {{- end }}
{{- end }}
