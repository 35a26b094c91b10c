#!/usr/bin/env bash
# Helm, and yq, with which the tests read what the chart renders.
# shellcheck source=scripts/setup/common.sh
source "$(dirname "$0")/common.sh"

conda helm 'kubernetes-helm=4.2' 'go-yq=4'
