#!/usr/bin/env bash
# Gives the report's tests a browser on a Debian machine. Needs root unless there is one already. Safe to run again.
set -euo pipefail

if ! command -v chromium >/dev/null; then
    # Other set-up may be using apt at the same time.
    apt-get -o DPkg::Lock::Timeout=600 update -qq
    DEBIAN_FRONTEND=noninteractive apt-get -o DPkg::Lock::Timeout=600 install -y -qq --no-install-recommends \
        chromium fonts-dejavu-core >/dev/null
fi
chromium --version
