{{- $config := deepCopy .Values.config }}
{{- if ($config.http).listen }}
  {{- fail "remove config.http.listen: the chart sets the address, and listenHost and service.port change it" }}
{{- end }}
{{- if ($config.ledger).data_dir }}
  {{- fail "remove config.ledger.data_dir: the chart keeps the ledger on its volume" }}
{{- end }}
{{- with include "dlqd.publicUrl" . }}
  {{- $_ := set $config "http" (set ($config.http | default dict) "public_url" .) }}
{{- end }}
{{- if include "dlqd.protectsMetrics" . }}
  {{- $_ := set $config "http" (set ($config.http | default dict) "protect_metrics" true) }}
{{- end }}
apiVersion: v1
kind: ConfigMap
metadata: {{- include "dlqd.metadata" (dict "root" .) | nindent 2 }}
data:
  dlqd.toml: |
    # Helm wrote this file from the value `config`.
    {{- include "dlqd.toml" $config | trim | nindent 4 }}
