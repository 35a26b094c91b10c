apiVersion: v1
kind: ServiceAccount
metadata: {{- include "dlqd.metadata" (dict "root" . "annotations" .Values.serviceAccount.annotations) | nindent 2 }}
automountServiceAccountToken: false
