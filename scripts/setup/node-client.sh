#!/usr/bin/env bash
# What the Node client's type check needs, and Python and Java to run the manual's examples.
# shellcheck source=scripts/setup/common.sh
source "$(dirname "$0")/common.sh"

command -v npm >/dev/null || debian nodejs npm
command -v python3 >/dev/null || debian python3
command -v javac >/dev/null || debian openjdk-17-jdk-headless
debian libjackson2-databind-java

client=$ROOT/clients/node
! cmp -s "$client/package.json" "$client/node_modules/.installed" || exit 0
npm install --prefix "$client" --silent --no-audit --no-fund --no-package-lock --ignore-scripts
cp "$client/package.json" "$client/node_modules/.installed"
