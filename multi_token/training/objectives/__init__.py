"""What a run minimises. Importing this registers the built-in objectives."""

from multi_token.training.objectives import align, anchored, distill, dpo, grpo, sft
from multi_token.training.objectives.base import OBJECTIVES, Objective, TrainingBatch

__all__ = ["OBJECTIVES", "Objective", "TrainingBatch", "align", "anchored", "distill", "dpo", "grpo", "sft"]
