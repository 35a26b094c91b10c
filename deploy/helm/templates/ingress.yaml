{{- if .Values.ingress.enabled }}
{{- $ingress := .Values.ingress }}
{{- $host := required "set ingress.host to the name at which people open the page" $ingress.host }}
{{- if not (include "dlqd.hasSignIn" .) }}
  {{- fail "an Ingress needs config.http.tokens or config.http.oidc: without them, dlqd serves only its own pod" }}
{{- end }}
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata: {{- include "dlqd.metadata" (dict "root" . "annotations" $ingress.annotations) | nindent 2 }}
spec:
  {{- with $ingress.className }}
  ingressClassName: {{ quote . }}
  {{- end }}
  {{- if $ingress.tls }}
  tls:
    - hosts: [{{ quote $host }}]
      {{- with $ingress.tlsSecretName }}
      secretName: {{ quote . }}
      {{- end }}
  {{- end }}
  rules:
    - host: {{ quote $host }}
      http:
        paths:
          - path: /
            pathType: Prefix
            backend:
              service:
                name: {{ include "dlqd.name" . }}
                port:
                  name: http
{{- end }}
