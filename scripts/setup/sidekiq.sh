#!/usr/bin/env bash
# Debian's Sidekiq 6.4, with Active Job and redis-namespace.
# shellcheck source=scripts/setup/common.sh
source "$(dirname "$0")/common.sh"

debian ruby-sidekiq ruby-activejob ruby-redis-namespace
