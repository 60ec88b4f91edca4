"""Each command that makes a run, as a function of its folder and of changes to its settings."""

import json

from harness import (
    CaptureSettings,
    ImportSettings,
    ReplaySettings,
    capture_prompts,
    import_traces,
    replay_run,
    run_task,
)
from tests.harness.doubling import Doubling

NAMES = ["run", "capture", "import", "replay"]


def producers(folder, settings, parent):
    model = {"model": settings().model, "layers": (1, 3), "device": "cpu"}
    asked = [[{"role": "user", "content": f"Is it {n // 2}?"}] for n in range(8)]
    prompts = [{"messages": messages, "label": n % 2} for n, messages in enumerate(asked)]
    chats = [
        row | {"messages": [*row["messages"], {"role": "assistant", "content": f"{n}"}]}
        for n, row in enumerate(prompts)
    ]
    (folder / "prompts.json").write_text(json.dumps(prompts))
    (folder / "chats.json").write_text(json.dumps(chats))
    steering = {"kind": "random_dense", "layer": 1, "position": "pre_tool", "alpha": 3, "controls": 1, "limit": 2}
    return {
        "run": lambda out, **more: run_task(Doubling(), out, settings(**more)),
        "capture": lambda out, **more: capture_prompts(folder / "prompts.json", out, CaptureSettings(**model | more)),
        "import": lambda out, **more: import_traces(folder / "chats.json", out, ImportSettings(**model | more)),
        "replay": lambda out, **more: replay_run(parent, out, ReplaySettings(**steering | more, device="cpu")),
    }
