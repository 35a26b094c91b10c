#!/usr/bin/env bash
# RabbitMQ 4.2, Celery, and the clients pika and amqplib.
# shellcheck source=scripts/setup/common.sh
source "$(dirname "$0")/common.sh"

debian openssl
conda rabbitmq4 rabbitmq-server=4.2

command -v npm >/dev/null || debian nodejs npm
if [ ! -e "$DLQD_TOOLS/rabbitmq-node/node_modules/amqplib" ]; then
  npm install --prefix "$DLQD_TOOLS/rabbitmq-node" --silent --no-audit --no-fund --ignore-scripts amqplib@0.10.9
fi

venv=$DLQD_TOOLS/rabbitmq-python
if [ ! -e "$venv/.installed" ]; then
  python3 -c 'import ensurepip' 2>/dev/null || debian python3 python3-venv
  python3 -m venv "$venv"
  "$venv/bin/pip" install -q --disable-pip-version-check 'celery==5.5.*' 'pika==1.3.*'
  touch "$venv/.installed"
fi
