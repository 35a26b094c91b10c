#!/usr/bin/env bash
# The job libraries for PostgreSQL that the long tests and the benchmarks run: pg-boss, Graphile Worker, Procrastinate,
# Oban for Python, River and Laravel's queue.
# shellcheck source=scripts/setup/common.sh
source "$(dirname "$0")/../common.sh"

# The current pg-boss, Graphile Worker and Oban need a newer Node and Python than Debian's.
conda job-tables nodejs=22 python=3.12 pip
folder=$DLQD_TOOLS/job-tables
if [ ! -e "$folder/.libraries" ]; then
  PATH=$folder/bin:$PATH npm install --prefix "$folder/node" --silent --no-audit --no-fund --no-package-lock --ignore-scripts \
    pg-boss10@npm:pg-boss@10.4.2 pg-boss11@npm:pg-boss@11.1.2 pg-boss12@npm:pg-boss@12.40.0 \
    graphile-worker16@npm:graphile-worker@0.16.6 graphile-worker18@npm:graphile-worker@0.18.0
  "$folder/bin/pip" install -q --disable-pip-version-check --root-user-action ignore \
    procrastinate==3.10.0 oban==0.7.0 'psycopg[binary,pool]==3.*'
  touch "$folder/.libraries"
fi

debian php-cli php-pgsql php-illuminate-queue php-illuminate-bus php-illuminate-events

river=$ROOT/tests/fixtures/postgres/river
sources=$(cat "$river"/* | sha256sum)
if [ "$(cat "$folder/.river" 2>/dev/null)" != "$sources" ]; then
  command -v go >/dev/null || { conda go go-nocgo=1.26 && PATH=$DLQD_TOOLS/go/bin:$PATH; }
  CGO_ENABLED=0 go build -C "$river" -buildvcs=false -o "$folder/bin/river-app" .
  echo "$sources" >"$folder/.river"
fi
