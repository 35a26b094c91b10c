#!/usr/bin/env bash
# Apache Kafka, Connect, Streams and Spring Kafka from Maven Central, the fixtures that run them, and kcat.
# Also the Node and Python clients that the hand-written consumers use.
# shellcheck source=scripts/setup/common.sh
source "$(dirname "$0")/common.sh"

debian openjdk-17-jdk-headless maven kcat openssl

command -v npm >/dev/null || debian nodejs npm
if [ ! -e "$DLQD_TOOLS/kafka-node/node_modules/kafkajs" ]; then
  npm install --prefix "$DLQD_TOOLS/kafka-node" --silent --no-audit --no-fund --ignore-scripts kafkajs@2.2.4
fi

venv=$DLQD_TOOLS/kafka-python
if [ ! -e "$venv/.installed" ]; then
  python3 -c 'import ensurepip' 2>/dev/null || debian python3 python3-venv
  python3 -m venv "$venv"
  "$venv/bin/pip" install -q --disable-pip-version-check 'confluent-kafka==2.16.*'
  touch "$venv/.installed"
fi

home=$DLQD_TOOLS/kafka
fixtures=$ROOT/tests/fixtures/kafka
mkdir -p "$home"

if ! cmp -s "$fixtures/pom.xml" "$home/pom.xml"; then
  rm -rf "${home:?}/lib" "$home/built"
  mvn -B -q -f "$fixtures/pom.xml" org.apache.maven.plugins:maven-dependency-plugin:3.8.1:copy-dependencies \
    -DoutputDirectory="$home/lib"
  cp "$fixtures/pom.xml" "$home/pom.xml"
fi

version=$(cat "$0" "$fixtures"/*.java | sha256sum)
[ "$version" != "$(cat "$home/built" 2>/dev/null)" ] || exit 0
rm -rf "$home/classes"
mkdir -p "$home/classes/META-INF/services"
echo Sink >"$home/classes/META-INF/services/org.apache.kafka.connect.sink.SinkConnector"
javac -proc:none -cp "$home/lib/*" -d "$home/classes" "$fixtures"/*.java

# `java @options CLASS` runs a fixture. The first compiler tier and one collector thread start soonest on few cores.
cat >"$home/options" <<OPTIONS
-cp "$home/classes$(printf ':%s' "$home"/lib/*.jar)"
-Xmx768m -XX:TieredStopAtLevel=1 -XX:+UseSerialGC -Xms256m -XX:-UsePerfData
-XX:+UnlockDiagnosticVMOptions -XX:-BytecodeVerificationRemote
-Dorg.slf4j.simpleLogger.defaultLogLevel=warn
-Dorg.slf4j.simpleLogger.log.org.springframework=off
OPTIONS
echo "$version" >"$home/built"
