#!/usr/bin/env bash
# "Two Forms of Epiphenomenal Probes in Code Agents": rollouts, memory study, probes, causal checks and a guard.
# The same command resumes. QUESTIONS=FILE replaces the hub's HotpotQA.
set -euo pipefail

case "${1:-}:$#" in
  qwen:3) task=(swebench-pro --data "$3") ;;
  small:2) task=(hotpotqa) ;;
  *) echo "usage: $0 qwen OUT SWE_BENCH_PRO_CLONE | $0 small OUT" >&2 && exit 2 ;;
esac
settings="$(dirname "$0")/$1" out=$2 incomplete=0

# A step can fail for good reason, such as a label with one class. The others are still worth having.
step() {
  echo "== rollprobe $*" >&2
  rollprobe "$@" || { [ $? -eq 130 ] && exit 130; incomplete=1; }
}

step run "${task[@]}" --config "$settings/agent.toml" --out "$out/agent"
step audit "$out/agent"
step probe "$out/agent" --config "$settings/probe.toml" --out "$out/capability"
if [ -d "$out/capability" ]; then
  step causal "$out/agent" --probe "$out/capability" --config "$settings/causal.toml" --out "$out/causal-capability"
fi

step memory-study --config "$settings/memory.toml" ${QUESTIONS:+--data "$QUESTIONS"} --out "$out/memory"
for probe in "$out"/memory/probes/*; do
  [ -d "$probe" ] || continue
  step causal "$out/memory/ensemble-gated" --probe "$probe" --config "$settings/causal.toml" \
    --out "$out/causal-memory-$(basename "$probe")"
done

probes=("$out/capability")
[ -d "$out/memory/probes/has_think_v1" ] && probes+=("$out/memory/probes/has_think_v1")
step guard "${probes[@]}" --run "$out/agent" --out "$out/guard"

[ $incomplete -eq 0 ] || echo "Some steps failed: see their messages above." >&2
exit $incomplete
