#!/usr/bin/env bash
# The linters, and a Python with what the benchmarks import.
# shellcheck source=scripts/setup/common.sh
source "$(dirname "$0")/common.sh"

debian shellcheck
[ -x "$DLQD_TOOLS/biome/node_modules/.bin/biome" ] || npm install --silent --prefix "$DLQD_TOOLS/biome" @biomejs/biome@2.6.12

venv=$DLQD_TOOLS/python
[ ! -e "$venv/.installed" ] || exit 0
python3 -c 'import ensurepip' 2>/dev/null || debian python3 python3-venv
python3 -m venv "$venv"
"$venv/bin/pip" install -q --disable-pip-version-check mypy==2.5.0 numpy==2.4.6 ruff==0.17.8 drain3==0.9.11
touch "$venv/.installed"
