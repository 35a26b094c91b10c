{{- if .Values.prometheusRule.enabled }}
{{- $files := .Values.prometheusRule.files }}
{{- if and (has "queues.yml" $files) (not (has "recording.yml" $files)) }}
  {{- fail "add recording.yml to prometheusRule.files: queues.yml needs it" }}
{{- end }}
{{- $groups := list }}
{{- range $files }}
  {{- $text := $.Files.Get (printf "rules/%s" .) | required (printf "prometheusRule.files: the chart has no rules/%s" .) }}
  {{- $groups = concat $groups (fromYaml $text).groups }}
{{- end }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata: {{- include "dlqd.metadata" (dict "root" . "labels" .Values.prometheusRule.labels) | nindent 2 }}
spec:
  groups: {{- toYaml $groups | nindent 4 }}
{{- end }}
