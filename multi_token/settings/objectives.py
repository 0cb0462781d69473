"""The flags of the built-in objectives. They stand apart from the objectives so that `--help` needs no torch."""

from pydantic import Field

from multi_token.settings.base import Settings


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


class ObjectiveFlags(DpoSettings, DistillSettings, AnchoredSettings):
    pass
