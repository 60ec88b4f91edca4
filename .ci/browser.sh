#!/usr/bin/env bash
# Gives the report's tests a browser on a Debian machine. Needs root unless there is one already. Safe to run again.
set -euo pipefail
source "$(dirname "$0")/common.sh"

need chromium chromium fonts-dejavu-core
chromium --version
