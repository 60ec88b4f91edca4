"""Has Inspect write `log.eval` and `log.json` in a folder. A script, since an eval patches asyncio and logging."""

import sys
from pathlib import Path

from inspect_ai import Task, eval
from inspect_ai.dataset import Sample
from inspect_ai.log import read_eval_log, write_eval_log
from inspect_ai.model import ContentReasoning, ModelOutput, ModelUsage, get_model
from inspect_ai.scorer import includes
from inspect_ai.solver import generate, use_tools
from inspect_ai.tool import ToolDef, ToolError


async def count_jars(shelf: int):
    if shelf != 4:
        raise ToolError("No such shelf.")
    return "11 " * 60


def reply(messages, *_):
    if messages[0].text == "Crash.":
        raise RuntimeError("no model")
    if messages[-1].role == "tool":
        output = ModelOutput.from_content("mock", f"It says {messages[-1].text[:2]}.")
    else:
        output = ModelOutput.for_tool_call("mock", "count_jars", {"shelf": int(messages[0].text[-2])})
        output.message.content = [ContentReasoning(reasoning="Count first.")]
    output.usage = ModelUsage()  # or Inspect would download a tokenizer to count with
    return output


tool = ToolDef(count_jars, description="Look it up.", parameters={"shelf": "Its number."})
samples = [Sample(text, target="11", metadata={"room": "pantry"}) for text in ("Shelf 4?", "Shelf 5?", "Crash.")]
task = Task(samples, solver=[use_tools(tool), generate()], scorer=includes(), name="jars")
folder = Path(sys.argv[1])
[log] = eval(
    task, get_model("mockllm/model", custom_outputs=reply), log_dir=str(folder), display="none", fail_on_error=False
)
write_eval_log(read_eval_log(Path(log.location).rename(folder / "log.eval")), folder / "log.json")
