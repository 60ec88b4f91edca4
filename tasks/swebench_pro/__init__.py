"""SWE-bench Pro: an agent fixes an issue in a container, and its patch is graded in a fresh one."""

from tasks.swebench_pro.task import SWEBenchPro

__all__ = ["SWEBenchPro"]
