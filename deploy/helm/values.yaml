# One release runs one dlqd. For a redundant pair, install two releases, as docs/kubernetes.md shows.

image:
  # No image is published. Build the Dockerfile, push the image, and give its name here.
  repository: ""
  # The default is the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# dlqd's config, written as YAML. It has the same tables and keys as dlqd.toml.
# It goes into a ConfigMap, so give each secret as {file: PATH} or {env: NAME}.
config: {}

# The names of Secrets in the release's namespace. Each key becomes the file /etc/dlqd/secrets/NAME/KEY.
secrets: []

# Variables for the container. A new value in a Secret reaches a variable only at a restart.
env: []
envFrom: []

# More volumes, such as a ConfigMap with a CA certificate.
extraVolumes: []
extraVolumeMounts: []

# The volume for the ledger. Kubernetes does not let an upgrade change these values.
persistence:
  # The ledger stays under 1 GiB by default. The rest is room for converting it at an upgrade.
  size: 5Gi
  # The default is the cluster's default class. SQLite needs a local disk or block storage, not NFS.
  storageClass: ""
  # The name of a claim to use instead of a new one.
  existingClaim: ""

# The address in the pod on which dlqd listens. In a cluster with IPv6 pods, use "[::]".
listenHost: 0.0.0.0

service:
  type: ClusterIP
  port: 7857
  annotations: {}

# An Ingress needs a token or single sign-on in the config. Its host is the default for config.http.public_url.
ingress:
  enabled: false
  host: ""
  className: ""
  annotations: {}
  tls: true
  # The Secret with the certificate. Without one, the Ingress controller chooses the certificate.
  tlsSecretName: ""

# This needs the Prometheus Operator.
serviceMonitor:
  enabled: false
  # The labels by which your Prometheus selects ServiceMonitors.
  labels: {}
  # The rules need a minute or less.
  interval: 30s
  # The Secret and its key that hold a `read` token, for when /metrics needs one.
  tokenSecret:
    name: ""
    key: ""

# This needs the Prometheus Operator. The rules cover every dlqd, so enable them in one release only.
prometheusRule:
  enabled: false
  # The labels by which your Prometheus selects PrometheusRules.
  labels: {}
  # Files in rules/. Add relay.yml to pass dlqd's own alerts on, if dlqd has no `alertmanager` receiver.
  files: [health.yml, recording.yml, queues.yml]

# ConfigMaps for Grafana's dashboard sidecar. The dashboards cover every dlqd, so enable them in one release only.
dashboards:
  enabled: false
  labels:
    grafana_dashboard: "1"
  annotations: {}

serviceAccount:
  # Annotations can give the pod a cloud role, such as one for SQS.
  annotations: {}

# 128 MiB is enough for 1,000 queues during a flood. There is no CPU limit, because it would delay alerts in a flood.
resources:
  requests:
    cpu: 100m
    memory: 128Mi
  limits:
    memory: 512Mi

# dlqd serves nothing while it converts the ledger of an older version. This allows an hour for that.
startupProbe:
  httpGet: {path: /healthz, port: http}
  periodSeconds: 5
  timeoutSeconds: 5
  failureThreshold: 720
# Neither of these fails when a broker is down, because a restart would not help.
livenessProbe:
  httpGet: {path: /healthz, port: http}
  periodSeconds: 10
  timeoutSeconds: 5
  failureThreshold: 6
readinessProbe:
  httpGet: {path: /readyz, port: http}
  periodSeconds: 10
  timeoutSeconds: 5
  failureThreshold: 3

# These two meet the `restricted` Pod Security level. 65532 is the image's user.
podSecurityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  fsGroup: 65532
  # Otherwise each start would open the ledger and its key to the group.
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile:
    type: RuntimeDefault
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities:
    drop: [ALL]

podAnnotations: {}
podLabels: {}
priorityClassName: ""
nodeSelector: {}
tolerations: []
# By default, the pod prefers a node on which no other dlqd of its namespace runs.
affinity: {}
