{{- if .Values.dashboards.enabled }}
{{- $metadata := merge (dict "root" .) (pick .Values.dashboards "labels" "annotations") }}
{{- range $path, $_ := .Files.Glob "dashboards/*.json" }}
---
apiVersion: v1
kind: ConfigMap
{{- $_ := set $metadata "suffix" (printf "dashboard-%s" (base $path | trimSuffix ".json")) }}
metadata: {{- include "dlqd.metadata" $metadata | nindent 2 }}
data:
  # Grafana's sidecar puts the files of all charts in one folder, so the name has a prefix.
  dlqd-{{ base $path }}: | {{- $.Files.Get $path | trim | nindent 4 }}
{{- else }}
  {{- fail "the chart has no dashboards: its `dashboards` must be a link to the repository's folder" }}
{{- end }}
{{- end }}
