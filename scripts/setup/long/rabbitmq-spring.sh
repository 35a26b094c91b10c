#!/usr/bin/env bash
# A worker that uses Spring AMQP and Spring Cloud Stream.
# shellcheck source=scripts/setup/common.sh
source "$(dirname "$0")/../common.sh"

fixture=$ROOT/tests/fixtures/rabbitmq/spring
spring=$DLQD_TOOLS/rabbitmq-spring
sources=$(cat "$fixture/pom.xml" "$fixture"/*.java | sha256sum)
if [ "$(cat "$spring/.built" 2>/dev/null)" != "$sources" ]; then
  debian openjdk-17-jdk-headless maven
  rm -rf "$spring"
  mvn -q -B -f "$fixture/pom.xml" dependency:copy-dependencies -DoutputDirectory="$spring/lib"
  javac -proc:none -parameters -cp "$spring/lib/*" -d "$spring/classes" "$fixture"/*.java
  echo "$sources" >"$spring/.built"
fi
