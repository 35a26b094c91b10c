#!/usr/bin/env bash
# Debian's RabbitMQ 3.10.
# shellcheck source=scripts/setup/common.sh
source "$(dirname "$0")/../common.sh"

debian rabbitmq-server

# Debian's command is a wrapper that changes user, so the tests run the release's own.
mkdir -p "$DLQD_TOOLS/rabbitmq3"
ln -sfn /usr/lib/rabbitmq/bin "$DLQD_TOOLS/rabbitmq3/bin"
