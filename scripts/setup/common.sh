# shellcheck shell=bash
# Sourced by each set-up script. Every step is skipped when its result is already there.
set -euo pipefail

ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)
export DLQD_TOOLS=${DLQD_TOOLS:-$ROOT/target/tools}
mkdir -p "$DLQD_TOOLS"
# It exists only where the toolchain lacks clippy or rustfmt.
export PATH=$DLQD_TOOLS/rust/bin:$PATH

as_root() {
  if [ "$(id -u)" = 0 ]; then "$@"; else sudo "$@"; fi
}

# Installs Debian packages without starting their services: the tests start their own, on loopback.
debian() {
  local package missing=() policy=/usr/sbin/policy-rc.d status=0
  for package in "$@"; do
    dpkg-query -W -f '${Status}' "$package" 2>/dev/null | grep -q 'ok installed' || missing+=("$package")
  done
  [ ${#missing[@]} -gt 0 ] || return 0
  as_root apt-get update -qq
  if [ -e "$policy" ]; then policy=; else printf '#!/bin/sh\nexit 101\n' | as_root install -m 755 /dev/stdin "$policy"; fi
  as_root env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "${missing[@]}" || status=$?
  [ -z "$policy" ] || as_root rm "$policy"
  return "$status"
}

# conda NAME SPEC...: installs conda-forge packages in $DLQD_TOOLS/NAME.
conda() {
  local prefix=$DLQD_TOOLS/$1
  shift
  [ ! -e "$prefix/.installed" ] || return 0
  command -v micromamba >/dev/null || { echo "micromamba is needed to install $*: see https://mamba.readthedocs.io" >&2; return 1; }
  micromamba create -y -q -p "$prefix" -c conda-forge --override-channels "$@"
  touch "$prefix/.installed"
}
