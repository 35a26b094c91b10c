{{/*
Helm reads every number in a values file as a float, so its own toToml writes 1024 as 1024.0.
These templates write each plain value as JSON instead. That is valid TOML, and a whole number stays whole.
They leave out a key whose value is null, so that one values file can remove a key that another sets.
*/}}

{{- define "dlqd.toml.key" -}}
{{- if regexMatch "^[A-Za-z0-9_-]+$" . }}{{ . }}{{ else }}{{ toRawJson . }}{{ end -}}
{{- end -}}

{{/* A value on one line. */}}
{{- define "dlqd.toml.value" -}}
{{- $parts := list -}}
{{- if kindIs "map" . -}}
  {{- range $key, $value := . -}}
    {{- if not (kindIs "invalid" $value) -}}
      {{- $parts = append $parts (printf "%s = %s" (include "dlqd.toml.key" $key) (include "dlqd.toml.value" $value)) -}}
    {{- end -}}
  {{- end -}}
  {{- printf "{ %s }" (join ", " $parts) -}}
{{- else if kindIs "slice" . -}}
  {{- range . }}{{ $parts = append $parts (include "dlqd.toml.value" .) }}{{ end -}}
  {{- printf "[%s]" (join ", " $parts) -}}
{{- else -}}
  {{- toRawJson . -}}
{{- end -}}
{{- end -}}

{{/* A whole file. Each top-level key of dlqd's config is a table. */}}
{{- define "dlqd.toml" -}}
{{- range $name, $table := . -}}
  {{- if kindIs "map" $table -}}
    {{- printf "\n[%s]\n" (include "dlqd.toml.key" $name) -}}
    {{- range $key, $value := $table -}}
      {{- if not (kindIs "invalid" $value) -}}
        {{- printf "%s = %s\n" (include "dlqd.toml.key" $key) (include "dlqd.toml.value" $value) -}}
      {{- end -}}
    {{- end -}}
  {{- else if not (kindIs "invalid" $table) -}}
    {{- fail (printf "config.%s must be a table of settings" $name) -}}
  {{- end -}}
{{- end -}}
{{- end -}}
