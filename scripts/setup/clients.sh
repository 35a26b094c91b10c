#!/usr/bin/env bash
# Builds the Python and JVM clients as users do, so that the tests run the packages and not the sources.
# It also installs what the Node client's type check needs.
# shellcheck source=scripts/setup/common.sh
source "$(dirname "$0")/common.sh"

command -v npm >/dev/null || debian nodejs npm
python3 -c 'import ensurepip' 2>/dev/null || debian python3 python3-venv
debian openjdk-17-jdk-headless maven

# A checksum of this script and of the given files and folders.
checksum() {
  find "$0" "$@" -type f -not -name '*.pyc' -print0 | sort -z | xargs -0 cat | sha256sum
}

node=$ROOT/clients/node
if ! cmp -s "$node/package.json" "$node/node_modules/.installed"; then
  npm install --prefix "$node" --silent --no-audit --no-fund --no-package-lock --ignore-scripts
  cp "$node/package.json" "$node/node_modules/.installed"
fi

python=$ROOT/clients/python
venv=$DLQD_TOOLS/python-client
sources=$(checksum "$python"/{pyproject.toml,src})
if [ "$sources" != "$(cat "$venv/.built" 2>/dev/null)" ]; then
  [ -x "$venv/bin/pip" ] || python3 -m venv "$venv"
  pip=("$venv/bin/pip" -q --disable-pip-version-check)
  "${pip[@]}" install 'celery==5.5.*' 'confluent-kafka==2.11.*'
  # The build leaves files beside the sources, so it gets a copy.
  rm -rf "$venv/package"
  cp -r "$python" "$venv/package"
  "${pip[@]}" wheel --no-deps --wheel-dir "$venv/package/dist" "$venv/package"
  "${pip[@]}" install --force-reinstall "$venv"/package/dist/*.whl
  echo "$sources" >"$venv/.built"
fi

jvm=$ROOT/clients/jvm
home=$DLQD_TOOLS/jvm-client
sources=$(checksum "$jvm"/{pom.xml,src/main})
if [ "$sources" != "$(cat "$home/.built" 2>/dev/null)" ]; then
  rm -rf "$jvm/target"
  mvn -B -q -f "$jvm/pom.xml" package -DskipTests
  install -D "$jvm"/target/dlqd-client-*.jar "$home/dlqd-client.jar"
  echo "$sources" >"$home/.built"
fi
