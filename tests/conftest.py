import gc

import pytest
from hypothesis import HealthCheck, settings

from tests.tiny import save_tiny_model

# No test may fail on the machine's speed or on the luck of a draw.
settings.register_profile(
    "repeatable", derandomize=True, database=None, deadline=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("repeatable")
# As in the command: searching torch's and transformers' objects for cycles is slow.
gc.set_threshold(50_000)


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    """A tiny random hybrid model with Qwen3.6's template, for `--model`."""
    return save_tiny_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(autouse=True)
def no_retries(monkeypatch):
    """A planted failure would otherwise wait through every pause."""
    monkeypatch.setattr("harness.pipeline.retries.RETRY_PAUSES", ())
