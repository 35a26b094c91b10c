{{- $name := include "dlqd.name" . }}
{{- $repository := required "set image.repository to the image that you built: none is published" .Values.image.repository }}
apiVersion: apps/v1
kind: StatefulSet
metadata: {{- include "dlqd.metadata" (dict "root" .) | nindent 2 }}
spec:
  replicas: 1
  serviceName: {{ $name }}
  # With the default policy, an upgrade does not replace a pod that never became ready.
  podManagementPolicy: Parallel
  selector:
    matchLabels: {{- include "dlqd.selectorLabels" . | nindent 6 }}
  template:
    metadata:
      labels: {{- merge (include "dlqd.selectorLabels" . | fromYaml) .Values.podLabels | toYaml | nindent 8 }}
      {{- with .Values.podAnnotations }}
      annotations: {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      serviceAccountName: {{ $name }}
      # dlqd never calls the Kubernetes API.
      automountServiceAccountToken: false
      # Kubernetes would set variables such as DLQD_PORT for each Service, and dlqd reads its settings from DLQD_ names.
      enableServiceLinks: false
      terminationGracePeriodSeconds: 30
      securityContext: {{- toYaml .Values.podSecurityContext | nindent 8 }}
      {{- range $key := list "imagePullSecrets" "priorityClassName" "nodeSelector" "tolerations" "affinity" }}
      {{- with get $.Values $key }}
      {{- dict $key . | toYaml | nindent 6 }}
      {{- end }}
      {{- end }}
      {{- if not .Values.affinity }}
      affinity:
        podAntiAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 100
              podAffinityTerm:
                topologyKey: kubernetes.io/hostname
                labelSelector:
                  matchLabels:
                    app.kubernetes.io/name: dlqd
      {{- end }}
      containers:
        - name: dlqd
          image: {{ printf "%s:%s" $repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args: [run]
          env:
            - name: DLQD_CONFIG
              value: /etc/dlqd/config/dlqd.toml
            # dlqd creates this folder for its own user only. Some volumes have a root that everyone can read.
            - name: DLQD_DATA_DIR
              value: /var/lib/dlqd/data
            - name: DLQD_LISTEN
              value: {{ printf "%s:7857" .Values.listenHost | quote }}
            {{- with .Values.env }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          ports:
            - name: http
              containerPort: 7857
          # If dlqd refuses its config or its ledger, `kubectl describe pod` then shows why.
          terminationMessagePolicy: FallbackToLogsOnError
          {{- range $key := list "envFrom" "startupProbe" "livenessProbe" "readinessProbe" "resources" "securityContext" }}
          {{- with get $.Values $key }}
          {{- dict $key . | toYaml | nindent 10 }}
          {{- end }}
          {{- end }}
          # The config and the Secrets are whole folders, because Kubernetes never updates a file that is mounted alone.
          volumeMounts:
            - name: config
              mountPath: /etc/dlqd/config
              readOnly: true
            {{- range $index, $secret := .Values.secrets }}
            - name: secret-{{ $index }}
              mountPath: /etc/dlqd/secrets/{{ $secret }}
              readOnly: true
            {{- end }}
            - name: data
              mountPath: /var/lib/dlqd
            # SQLite writes temporary files for large sorts.
            - name: tmp
              mountPath: /tmp
            {{- with .Values.extraVolumeMounts }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
      volumes:
        - name: config
          configMap:
            name: {{ $name }}
        {{- range $index, $secret := .Values.secrets }}
        - name: secret-{{ $index }}
          secret:
            secretName: {{ $secret | quote }}
            # This is 0440 in octal. dlqd reads the files through fsGroup.
            defaultMode: 288
        {{- end }}
        - name: tmp
          emptyDir: {}
        {{- with .Values.persistence.existingClaim }}
        - name: data
          persistentVolumeClaim:
            claimName: {{ quote . }}
        {{- end }}
        {{- with .Values.extraVolumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
  {{- if not .Values.persistence.existingClaim }}
  # An upgrade cannot change this template, so it has no label with a version.
  volumeClaimTemplates:
    - apiVersion: v1
      kind: PersistentVolumeClaim
      metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        {{- with .Values.persistence.storageClass }}
        storageClassName: {{ quote . }}
        {{- end }}
        resources:
          requests:
            storage: {{ .Values.persistence.size | quote }}
  {{- end }}
