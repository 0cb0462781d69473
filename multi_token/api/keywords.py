"""The keywords of the public calls. scripts/generate_reference.py writes this file from `settings/`."""

import os
from collections.abc import Sequence
from typing import Literal, TypedDict

import torch

Name = str | os.PathLike[str]  # A folder, a hub id or a zoo name.


class SamplingKeywords(TypedDict, total=False):
    max_new_tokens: int
    temperature: float
    top_p: float
    top_k: int
    min_p: float
    typical_p: float
    repetition_penalty: float
    presence_penalty: float
    frequency_penalty: float
    stop: str | Sequence[str]
    seed: int | None
    logit_bias: object
    response_format: object


class LoadKeywords(TypedDict, total=False):
    plugin: Name | Sequence[Name]
    max_tiles: int | None
    load_bits: Literal[32, 16, 8, 4] | None
    device: str | torch.device | None
    model_name_or_path: Name | None
    encoder_name_or_path: Name | None
    backend: Literal["torch", "llama.cpp"]


class CreateKeywords(TypedDict, total=False):
    plugin: Name | Sequence[Name]
    max_tiles: int | None
    modality_builder: str | None
    encoder_name_or_path: Name | None
    chat_template: Name | None
    enable_thinking: bool
    target: Literal["transformers", "llama.cpp"] | None
    load_bits: Literal[32, 16, 8, 4] | None
    device: str | torch.device | None


class TrainKeywords(TypedDict, total=False):
    plugin: Name | Sequence[Name]
    max_tiles: int | None
    model_name_or_path: Name | None
    modality_builder: str | None
    encoder_name_or_path: Name | None
    modalities: object
    model_lora_path: Name | None
    pretrained_projectors_path: Name | None
    chat_template: Name | None
    enable_thinking: bool
    target: Literal["transformers", "llama.cpp"] | None
    model_cls: str | None
    dataset_split: str | None
    prompt: str | None
    media_column: str | None
    answer_column: str | Sequence[str] | None
    answer_kind: Literal["text", "number", "tags", "json"] | None
    describe: str | None
    encoding: str | None
    media_root: Name | None
    ignore_columns: str | Sequence[str]
    feature_cache: bool | None
    feature_cache_dir: Name | None
    feature_cache_gb: float | None
    config: Name | None
    dataset_path: Name | Sequence[Name]
    dataset_weights: float | Sequence[float] | None
    validation_fraction: float
    validation_group: str | None
    early_stopping_patience: int | None
    eval_dataset_path: Name | None
    eval_dataset_split: str | None
    output_dir: Name | None
    overwrite_output_dir: bool
    pretrain_projectors: bool
    lora_enable: bool | None
    lora_r: int
    lora_alpha: int
    lora_dropout: float
    lora_target_modules: str | Sequence[str]
    use_dora: bool
    use_rslora: bool
    projector_learning_rate: float | None
    train_encoder: Literal["lora", "full", "none"] | None
    encoder_learning_rate: float | None
    augment: object
    bits: Literal[32, 16, 8, 4] | None
    model_max_length: int | None
    max_bad_rows: float
    objective: str | None
    streaming: bool
    attn_implementation: str | None
    packing: bool
    label_smoothing_factor: float
    anchor_weight: float
    anchor_share: float
    distill_temperature: float
    dpo_beta: float
    dpo_sft_weight: float
    reward_funcs: object
    reward_weights: float | Sequence[float]
    num_generations: int
    max_completion_length: int
    temperature: float
    beta: float
    scale_rewards: Literal["group", "none"]
    mask_truncated_completions: bool
    max_steps: int
    seed: int
    gradient_accumulation_steps: int
    per_device_train_batch_size: int
    per_device_eval_batch_size: int
    learning_rate: float
    num_train_epochs: float
    weight_decay: float
    warmup_steps: float
    eval_steps: float
    save_steps: float
    logging_steps: float
    lr_scheduler_type: str
    optim: str
    metric_for_best_model: str
    report_to: str
    bf16: bool
    resume_from_checkpoint: bool | Name


class CheckKeywords(TrainKeywords, total=False):
    show: int
    output_json: Name | None


class AnswerKeywords(SamplingKeywords, total=False):
    dataset_split: str | None
    prompt: str | None
    media_column: str | None
    answer_column: str | Sequence[str] | None
    answer_kind: Literal["text", "number", "tags", "json"] | None
    describe: str | None
    encoding: str | None
    media_root: Name | None
    ignore_columns: str | Sequence[str]
    batch_size: int
    choices: str | Sequence[str]


class EvaluateKeywords(AnswerKeywords, LoadKeywords, total=False):
    feature_cache: bool | None
    feature_cache_dir: Name | None
    feature_cache_gb: float | None
    dataset_path: Name | None
    output_json: Name | None
    predictions_path: Name | None
    report: Name | None
    group_by: str | None
    max_bad_rows: float
    metrics: str | Sequence[str]
    no_text_drift: bool
    no_shuffled: bool


class PredictKeywords(AnswerKeywords, LoadKeywords, total=False):
    feature_cache: bool | None
    feature_cache_dir: Name | None
    feature_cache_gb: float | None
    dataset_path: Name | None
    output_path: Name
    overwrite: bool
    max_bad_rows: float | None


class ServeKeywords(SamplingKeywords, LoadKeywords, total=False):
    max_batch_size: int
    prefill_chunk: int
    media_cache_mb: float
    kv_cache_mb: float | None
    prefix_cache_mb: float
    drafts: bool
    plain: bool
    vllm_url: str | None
    vllm_timeout: float
    host: str
    port: int
    api_key: str | Sequence[str]
    no_api_key: bool
    media_root: Name | None
    allow_media_host: str | Sequence[str]
    model_max_length: int | None
    max_queue: int
    max_body_mb: float
    max_items: int
    max_audio_seconds: float


class ExportKeywords(TypedDict, total=False):
    plugin: Name | Sequence[Name]
    max_tiles: int | None
    load_bits: Literal[32, 16, 8, 4] | None
    device: str | torch.device | None
    model_name_or_path: Name | None
    encoder_name_or_path: Name | None
    format: Literal["lm", "transformers", "gguf"]
    llama_server: str | None
