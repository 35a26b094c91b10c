#!/usr/bin/env bash
# Two emulators of Amazon SQS. ElasticMQ moves and replays messages, and moto checks signatures and IAM policies.
# shellcheck source=scripts/setup/common.sh
source "$(dirname "$0")/common.sh"

pom=$ROOT/tests/fixtures/sqs/pom.xml
home=$DLQD_TOOLS/elasticmq
if ! cmp -s "$pom" "$home/pom.xml"; then
  debian openjdk-17-jdk-headless maven
  rm -rf "$home"
  mvn -B -q -f "$pom" org.apache.maven.plugins:maven-dependency-plugin:3.8.1:copy-dependencies -DoutputDirectory="$home/lib"
  cp "$pom" "$home/pom.xml"
fi

venv=$DLQD_TOOLS/moto
if [ ! -e "$venv/.installed" ]; then
  python3 -c 'import ensurepip' 2>/dev/null || debian python3 python3-venv
  python3 -m venv "$venv"
  # The extra moto[server] would bring the libraries for every other service of AWS.
  "$venv/bin/pip" install -q --disable-pip-version-check --no-compile moto==5.2.7 flask==3.1.3 flask-cors==6.1.0
  touch "$venv/.installed"
fi
