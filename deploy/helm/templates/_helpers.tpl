{{/*
The name of the release's objects. It always contains "dlqd", because the health rules know a target by its job's name.
Kubernetes adds 11 characters to a StatefulSet's name to make a label, which may have 63.
*/}}
{{- define "dlqd.name" -}}
{{- $name := ternary .Release.Name (printf "dlqd-%s" .Release.Name) (contains "dlqd" .Release.Name) -}}
{{- $name | trunc 52 | trimSuffix "-" -}}
{{- end -}}

{{- define "dlqd.selectorLabels" -}}
app.kubernetes.io/name: dlqd
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end -}}

{{- define "dlqd.labels" -}}
{{ include "dlqd.selectorLabels" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
helm.sh/chart: {{ printf "%s-%s" .Chart.Name .Chart.Version | replace "+" "_" }}
{{- end -}}

{{/* An object's metadata. It takes `root`, and optionally a `suffix` for the name, `labels` and `annotations`. */}}
{{- define "dlqd.metadata" -}}
name: {{ include "dlqd.name" .root }}{{ with .suffix }}-{{ . }}{{ end }}
namespace: {{ .root.Release.Namespace | quote }}
labels: {{- merge (include "dlqd.labels" .root | fromYaml) (.labels | default dict) | toYaml | nindent 2 }}
{{- with .annotations }}
annotations: {{- toYaml . | nindent 2 }}
{{- end }}
{{- end -}}

{{/* This is not empty if the values give dlqd a token or single sign-on. The chart cannot see inside `envFrom`. */}}
{{- define "dlqd.hasSignIn" -}}
{{- $http := .Values.config.http | default dict -}}
{{- if or $http.tokens $http.oidc }}yes{{ end -}}
{{- range .Values.env }}{{ if regexMatch "^DLQD__HTTP__(TOKENS|OIDC)__" .name }}yes{{ end }}{{ end -}}
{{- end -}}

{{/* The address at which people open the page, if there is one. */}}
{{- define "dlqd.publicUrl" -}}
{{- if (.Values.config.http).public_url -}}
{{ .Values.config.http.public_url }}
{{- else if .Values.ingress.enabled -}}
{{ ternary "https" "http" .Values.ingress.tls }}://{{ .Values.ingress.host }}
{{- end -}}
{{- end -}}

{{/*
This is not empty if /metrics needs a token. Unless the config decides, it does when it is reachable from outside the
cluster, and when a grant is limited to some queues or sources.
*/}}
{{- define "dlqd.protectsMetrics" -}}
{{- $http := .Values.config.http | default dict -}}
{{- if kindIs "bool" $http.protect_metrics -}}
  {{- if $http.protect_metrics }}yes{{ end -}}
{{- else -}}
  {{- if or .Values.ingress.enabled (ne .Values.service.type "ClusterIP") }}yes{{ end -}}
  {{- range concat (values ($http.tokens | default dict)) (($http.oidc).grants | default list) -}}
    {{- if or .queue .source }}yes{{ end -}}
  {{- end -}}
{{- end -}}
{{- end -}}
