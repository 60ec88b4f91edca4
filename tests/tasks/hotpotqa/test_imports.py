import subprocess
import sys

SEARCH = """
import sys
from tasks.hotpotqa.library import Library

assert Library([("Io", ["A moon."])]).search("moon").ok
assert "jax" not in sys.modules
import jax.lax
"""


def test_searching_does_not_start_jax_which_would_take_the_gpu(tmp_path):
    (tmp_path / "jax").mkdir()
    (tmp_path / "jax" / "__init__.py").touch()
    (tmp_path / "jax" / "lax.py").write_text("def top_k(*_):\n    raise SystemExit('JAX was started')")
    subprocess.run([sys.executable, "-c", SEARCH], cwd=tmp_path, check=True)
