#!/usr/bin/env bash
# Prometheus and Alertmanager, and the checkers for the dashboards, the compose file and the systemd unit.
# shellcheck source=scripts/setup/common.sh
source "$(dirname "$0")/common.sh"

debian prometheus prometheus-alertmanager systemd procps git
command -v npm >/dev/null || debian nodejs npm
conda compose docker-compose

manifest=$ROOT/tests/fixtures/monitoring/package.json
folder=$DLQD_TOOLS/monitoring
! cmp -s "$manifest" "$folder/.installed" || exit 0
mkdir -p "$folder"
cp "$manifest" "$folder/package.json"
npm install --prefix "$folder" --silent --no-audit --no-fund --no-package-lock --ignore-scripts
cp "$manifest" "$folder/.installed"
