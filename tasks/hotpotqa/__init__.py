"""HotpotQA (Yang et al., 2018): multi-hop questions over Wikipedia paragraphs."""

from tasks.hotpotqa.scoring import score_predictions
from tasks.hotpotqa.task import HotpotQA

__all__ = ["HotpotQA", "score_predictions"]
