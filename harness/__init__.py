"""The engine, the run store and everything that joins agents, tasks and probes.

Each command of `rollprobe` is one of the functions below. They are imported on first use, so that reading a run
does not pay for torch.
"""

from probing.lazy import lazy_exports

_HOMES = {
    "AgentProbeGuard": "guard.guard",
    "assess_prompts": "guard.commands",
    "refit_guard": "guard.commands",
    "tune_guard": "guard.tuning",
    "Drifted": "guard.environment",
    "Escalation": "guard.live",
    "run_memory_study": "memory.study",
    "AssessSettings": "settings",
    "GuardSettings": "settings",
    "WeightSettings": "settings",
    "MemoryStudySettings": "settings",
    "replay_run": "replay.runner",
    "ReplaySettings": "replay.settings",
    "run_causal": "causal.runner",
    "CausalSettings": "causal.settings",
    "summarize_replay": "replay.summary",
    "CausalResult": "causal.result",
    "score_pairs": "claims.scoring",
    "register_claim": "claims.registry",
    "record_verdict": "claims.registry",
    "attempt_claim": "claims.attempt",
    "PairsSettings": "claims.settings",
    "ClaimSettings": "claims.settings",
    "write_report": "report.writer",
    "ReportSettings": "report.settings",
    "import_traces": "imports.runner",
    "recapture_run": "imports.recapture",
    "ImportSettings": "imports.settings",
    "RecaptureSettings": "imports.settings",
    "save_probe": "probes",
    "AuditSettings": "settings",
    "CaptureSettings": "settings",
    "GradeSettings": "settings",
    "Run": "store",
    "RunSettings": "settings",
    "StoredTrace": "store",
    "audit_run": "audit",
    "capture_prompts": "capture",
    "export_run": "export",
    "grade_run": "grading",
    "label_run": "labels",
    "load_dataset": "datasets",
    "merge_runs": "shards",
    "run_demo": "demo",
    "run_task": "runner",
    "score_predictions": "grading",
    "summarize": "summary",
}
__all__ = list(_HOMES)
__getattr__ = lazy_exports(__name__, _HOMES)


def __dir__() -> list[str]:
    return __all__
