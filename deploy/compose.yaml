# dlqd with Redis, Prometheus and Grafana, published on this machine's loopback only. docs/install.md has the commands.
name: dlqd

services:
  redis:
    image: redis:7.4-alpine
    command: [redis-server, --appendonly, "yes", --maxmemory-policy, noeviction]
    ports: ["127.0.0.1:${REDIS_PORT:-6379}:6379"]
    volumes: [redis:/data]
    healthcheck:
      test: [CMD, redis-cli, ping]
      interval: 2s
      retries: 30
    restart: unless-stopped

  # A published port is not loopback to dlqd, so the page and the API need a token. This makes a random one, once.
  token:
    image: busybox:1.37
    command: [sh, -c, "test -s token || od -An -N24 -tx1 /dev/urandom | tr -d ' \\n' > token"]
    working_dir: /secrets
    volumes: [secrets:/secrets]
    network_mode: none

  dlqd:
    build: ..
    command: ${DLQD_COMMAND:-run}
    environment:
      DLQD_CONFIG: /etc/dlqd/dlqd.toml
    ports: ["127.0.0.1:7857:7857"]
    volumes:
      - ./dlqd.toml:/etc/dlqd/dlqd.toml:ro
      - secrets:/secrets:ro
      - dlqd:/var/lib/dlqd
    read_only: true
    tmpfs: [/tmp]
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    stop_grace_period: 30s
    depends_on:
      redis: { condition: service_healthy }
      token: { condition: service_completed_successfully }
    restart: unless-stopped

  prometheus:
    image: prom/prometheus:v3.5.0
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ../rules:/etc/rules:ro
      - prometheus:/prometheus
    restart: unless-stopped

  grafana:
    image: grafana/grafana:12.1.0
    # Visitors can look and explore. With every way to sign in turned off, there is no default password.
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_ANONYMOUS_ORG_ROLE: Editor
      GF_AUTH_BASIC_ENABLED: "false"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/dashboards/fleet.json
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - ./grafana/datasource.yml:/etc/grafana/provisioning/datasources/dlqd.yml:ro
      - ./grafana/dashboards.yml:/etc/grafana/provisioning/dashboards/dlqd.yml:ro
      - ../dashboards:/etc/dashboards:ro
    depends_on: [prometheus]
    restart: unless-stopped

volumes:
  dlqd:
  prometheus:
  redis:
  secrets:
