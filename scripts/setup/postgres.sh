#!/usr/bin/env bash
# Debian's PostgreSQL, and the Node client with which the tests' workers query it.
# shellcheck source=scripts/setup/common.sh
source "$(dirname "$0")/common.sh"

debian postgresql-15
mkdir -p "$DLQD_TOOLS/postgres"
ln -sfn /usr/lib/postgresql/15/bin "$DLQD_TOOLS/postgres/bin"

command -v npm >/dev/null || debian nodejs npm
if [ ! -e "$DLQD_TOOLS/postgres-node/node_modules/pg" ]; then
  npm install --prefix "$DLQD_TOOLS/postgres-node" --silent --no-audit --no-fund --ignore-scripts pg@8.16.3
fi
