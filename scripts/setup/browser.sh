#!/usr/bin/env bash
# Chromium, Playwright to drive it, and an OpenID Connect provider to sign in with.
# shellcheck source=scripts/setup/common.sh
source "$(dirname "$0")/common.sh"

command -v chromium >/dev/null || debian chromium
command -v npm >/dev/null || debian nodejs npm

manifest=$ROOT/tests/fixtures/web/package.json
folder=$DLQD_TOOLS/browser
! cmp -s "$manifest" "$folder/.installed" || exit 0
mkdir -p "$folder"
cp "$manifest" "$folder/package.json"
npm install --prefix "$folder" --silent --no-audit --no-fund --no-package-lock --ignore-scripts
cp "$manifest" "$folder/.installed"
