apiVersion: v1
kind: Service
metadata: {{- include "dlqd.metadata" (dict "root" . "annotations" .Values.service.annotations) | nindent 2 }}
spec:
  type: {{ .Values.service.type }}
  selector:
    {{- include "dlqd.selectorLabels" . | nindent 4 }}
    # Instances share nothing, so all requests must reach the same pod, even if someone scales the StatefulSet.
    statefulset.kubernetes.io/pod-name: {{ include "dlqd.name" . }}-0
  ports:
    - name: http
      port: {{ .Values.service.port }}
      targetPort: http
