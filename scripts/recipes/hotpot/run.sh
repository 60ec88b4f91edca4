#!/usr/bin/env bash
# A whole study on real HotpotQA questions: rollouts, the audit and a probe. The same command resumes.
set -euo pipefail

[ $# -ge 2 ] || { echo "usage: $0 QUESTIONS OUT [FLAGS OF rollprobe run]" >&2 && exit 2; }
settings=$(dirname "$0") questions=$1 out=$2
shift 2

rollprobe run hotpotqa --config "$settings/agent.toml" --data "$questions" --out "$out/run" "$@"
rollprobe audit "$out/run"
rollprobe probe "$out/run" --config "$settings/probe.toml" --out "$out/probe"
