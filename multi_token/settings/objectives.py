"""The flags of the built-in objectives. They stand apart from the objectives so that `--help` needs no torch."""

from collections.abc import Callable
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field, field_serializer

from multi_token.settings.base import Settings, as_list


class SftSettings(Settings):
    label_smoothing_factor: float = Field(0.0, ge=0, le=1, description="For sft: the share spread over all tokens.")


class AnchoredSettings(SftSettings):
    anchor_weight: float = Field(1.0, ge=0, description="For anchored: how firmly text answers are held to the base's.")
    anchor_share: float = Field(0.25, gt=0, le=1, description="For anchored: plain questions for each training row.")


class DistillSettings(Settings):
    distill_temperature: float = Field(2.0, gt=0, description="For distill: softens both distributions.")


class DpoSettings(Settings):
    dpo_beta: float = Field(0.1, gt=0, description="For dpo: the higher, the nearer the model stays to its start.")
    dpo_sft_weight: float = Field(1.0, ge=0, description="For dpo: the weight of the chosen answer's own likelihood.")


def name_of(reward: str | Callable[..., object]) -> str:
    return reward if isinstance(reward, str) else getattr(reward, "__name__", type(reward).__name__)


class GrpoSettings(Settings):
    reward_funcs: Annotated[list[str | Callable[..., object]], BeforeValidator(as_list)] = Field(
        [], description="For grpo: scores such as exact_match, a plugin's rewards, or in Python functions."
    )
    reward_weights: Annotated[list[float], BeforeValidator(as_list)] = Field(
        [], description="For grpo: one for each reward. Default: 1 each."
    )
    num_generations: int = Field(8, ge=2, description="For grpo: the answers that are sampled for each row.")
    max_completion_length: int = Field(512, ge=1, description="For grpo: the most tokens in each.")
    temperature: float = Field(1.0, gt=0, le=100, description="For grpo: of the sampling.")
    beta: float = Field(0.0, ge=0, description="For grpo: the weight of the KL from the model that the run began with.")
    scale_rewards: Literal["group", "none"] = Field(
        "group", description="For grpo: group divides the advantages by their group's deviation, and none does not."
    )
    mask_truncated_completions: bool = Field(False, description="For grpo: learn nothing from an answer that was cut.")

    @field_serializer("reward_funcs", when_used="json")
    def _by_name(self, rewards: list[str | Callable[..., object]]) -> list[str]:
        return list(map(name_of, rewards))


class ObjectiveFlags(GrpoSettings, DpoSettings, DistillSettings, AnchoredSettings):
    pass
