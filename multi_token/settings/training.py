"""What a model is made of, and what a training run can be told besides transformers' TrainingArguments."""

from collections.abc import Callable
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field, field_serializer

from multi_token.settings.augmentation import Augmentation
from multi_token.settings.base import Bits, CommandSettings, Names, Numbers, Settings, as_list
from multi_token.settings.data import CacheSettings, DataSettings
from multi_token.settings.loading import DeviceSettings, Target, TileSettings
from multi_token.settings.modalities import EncoderTraining, Modalities


class ModelSettings(TileSettings, CommandSettings):
    model_name_or_path: str | None = Field(None, description="The base language model: a hub id or a folder.")
    modality_builder: str | None = Field(
        None, description="NAME[,NAME]: speech, sound, image, video, document, ... Default: the encoder's kind."
    )
    encoder_name_or_path: str | None = Field(None, description="The encoder; one for each builder, comma-separated.")
    modalities: Modalities = Field([], description="Full settings for each modality, as a YAML list.")
    model_lora_path: str | None = Field(None, description="Start from this checkpoint: a folder, hub id or zoo name.")
    pretrained_projectors_path: str | None = Field(None, description="Start from only this checkpoint's projectors.")
    chat_template: str | None = Field(None, description="A Jinja template, or its file, in place of the base's own.")
    enable_thinking: bool = Field(
        False, description="Let a template with such a switch cue the model to reason. Default: if the answers reason."
    )
    target: Target | None = Field(
        None, description="transformers or llama.cpp: choose settings that it can run after an export."
    )
    model_cls: str | None = Field(None, description="For the original's commands: must fit the base's architecture.")


class CreateSettings(DeviceSettings, ModelSettings):
    pass


class TrainSettings(CacheSettings, DataSettings, ModelSettings):
    config: str | None = Field(None, description="A YAML recipe, or a shipped one's name. Flags override it.")
    dataset_path: Names = Field([], description="One or more files, folders or hub ids.")
    dataset_weights: Numbers | None = Field(None, description="How often each dataset's rows are used in an epoch.")
    validation_fraction: float = Field(0, ge=0, le=0.5, description="The share of the rows to hold out and score.")
    validation_group: str | None = Field(
        None, description="A column, such as speaker, whose rows with one value are all held out or all kept."
    )
    early_stopping_patience: int | None = Field(
        None, ge=1, description="Stop after so many validations in which --metric_for_best_model has not improved."
    )
    eval_dataset_path: str | None = Field(None, description="Validation rows, in place of --validation_fraction.")
    eval_dataset_split: str | None = Field(None, description="Its split. Default: the validation split.")
    output_dir: str | None = Field(None, description="Where the model goes. An unfinished run there is resumed.")
    overwrite_output_dir: bool = Field(False, description="Replace the model or the run that is in --output_dir.")
    pretrain_projectors: bool = Field(False, description="Train projectors only, with the language model frozen.")
    lora_enable: bool | None = Field(
        None, description="True trains LoRA, as the default does for free text. False trains every weight."
    )
    lora_r: int = Field(16, ge=1, description="LoRA's rank.")
    lora_alpha: int = Field(32, ge=1, description="LoRA's scale, times its rank.")
    lora_dropout: float = Field(0.0, ge=0, lt=1, description="Dropout on LoRA's input.")
    lora_target_modules: Names = Field([], description="Such as q_proj v_proj. Default: every linear layer.")
    use_dora: bool = Field(False, description="DoRA: also learn the length of each row of weights.")
    use_rslora: bool = Field(False, description="Rank-stabilised LoRA: divide alpha by the root of the rank.")
    projector_learning_rate: float | None = Field(
        None, gt=0, description="Default: --learning_rate if that is given, else 1e-3 for a new projector."
    )
    train_encoder: EncoderTraining | None = Field(
        None,
        description="lora, full or none, for every modality whose projector learns. Default: as it has learned before.",
    )
    encoder_learning_rate: float | None = Field(
        None, gt=0, description="Default: 3e-4 with LoRA, 2e-5 in full, and the projector's for a new encoder."
    )
    augment: Augmentation | None = Field(
        None, description="Change media at random. Alone, the usual ways; or a YAML list."
    )
    bits: Bits | None = Field(None, description="Precision of the frozen LM: 32 or 16, or 8 or 4 for QLoRA.")
    model_max_length: int | None = Field(None, ge=2, description="A longer row is a bad row. Default: the context.")
    max_bad_rows: float = Field(0.01, ge=0, description="Bad rows to skip: a count, or below 1 a fraction.")
    objective: str | None = Field(
        None,
        description="align, anchored, sft, distill, dpo, grpo or your own. Default: align for labels, else anchored.",
    )
    streaming: bool = Field(False, description="Read rows as they are needed. Needs --max_steps.")
    attn_implementation: str | None = Field(None, description="transformers' name for it, such as flash_attention_2.")
    packing: bool = Field(True, description="Pack rows together in place of padding them.")


# The built-in objectives' flags stand here, and not beside the objectives, so that `--help` needs no torch.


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
