#!/usr/bin/env bash
# Debian's Redis, Redis 6.2, Valkey, the four generations of BullMQ and the two of Bull that the tests run as real workers,
# and faketime to skew a clock.
# shellcheck source=scripts/setup/common.sh
source "$(dirname "$0")/common.sh"

command -v redis-server >/dev/null || debian redis-server
command -v npm >/dev/null || debian nodejs npm
debian faketime
conda redis6 redis-server=6.2
conda valkey valkey-server=9.1

manifest=$ROOT/tests/fixtures/bullmq/package.json
folder=$DLQD_TOOLS/bullmq
! cmp -s "$manifest" "$folder/.installed" || exit 0
mkdir -p "$folder"
cp "$manifest" "$folder/package.json"
npm install --prefix "$folder" --silent --no-audit --no-fund --no-package-lock --ignore-scripts
cp "$manifest" "$folder/.installed"
