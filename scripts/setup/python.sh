#!/usr/bin/env bash
# The linters for Python and shell, and what the benchmarks import.
# shellcheck source=scripts/setup/common.sh
source "$(dirname "$0")/common.sh"

venv=$DLQD_TOOLS/python
[ ! -e "$venv/.installed" ] || exit 0
python3 -c 'import ensurepip' 2>/dev/null || debian python3 python3-venv
python3 -m venv "$venv"
"$venv/bin/pip" install -q --disable-pip-version-check ruff mypy numpy drain3==0.9.11
touch "$venv/.installed"
