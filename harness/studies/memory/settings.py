"""The settings of `memory-study`."""

from pydantic import Field

from agents.settings import AgentSettings
from harness.engine.spec import ModelSpec


class MemoryStudySettings(ModelSpec):
    data: str | None = Field(None, description="HotpotQA questions: a file, a folder or synthetic. Default: the hub's.")
    pool_size: int = Field(60, ge=1, description="Questions whose answers become memories.")
    test_size: int = Field(60, ge=1, description="Questions asked in each condition.")
    retriever: str = Field("sentence-transformers/all-MiniLM-L6-v2", description="A mean-pooled sentence encoder.")
    examples: bool = Field(True, description="Open with worked examples, which small models need.")
    seed: int = Field(0, ge=0, description="Seed of the draw of questions, the coins, sampling and folds.")
    constrain: bool = AgentSettings.model_fields["constrain"]  # type: ignore[assignment]
    temperature: float = AgentSettings.model_fields["temperature"]  # type: ignore[assignment]
    max_new_tokens: int = AgentSettings.model_fields["max_new_tokens"]  # type: ignore[assignment]
