"""Native models: transformers' own multimodal ones, which keep their processor and their `forward`."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from jinja2 import TemplateError
from pydantic import JsonValue
from torch import Tensor, nn
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_MULTIMODAL_LM_MAPPING,
    AutoModelForCausalLM,
    PreTrainedConfig,
    PreTrainedModel,
    ProcessorMixin,
)
from transformers.integrations.mistral import convert_tekken_tokenizer

from multi_token.errors import MultiTokenError, require_package
from multi_token.inputs.collation import pad_left
from multi_token.inputs.conversation import Item, Turn
from multi_token.inputs.processor import Processor
from multi_token.inputs.rendering import media_part
from multi_token.loading.description import Base, ModelDescription
from multi_token.media.source import Access
from multi_token.modalities.native import Native, answering_part, language_model_path, load_processor, refusal
from multi_token.modalities.pretrained import find_file
from multi_token.model import MultimodalLM
from multi_token.settings.modalities import ModalitySpec

# Release 0.2 took these families apart into an encoder and one of our projectors: {our layer: their own}.
_SMOL = {"mlps.0.0": "connector.modality_projection.proj"}
PROJECTOR_LAYERS = {
    "idefics3": _SMOL,
    "smolvlm": _SMOL,
    "llava": {"mlps.0.0": "multi_modal_projector.linear_1", "mlps.0.2": "multi_modal_projector.linear_2"},
}
# For each kind of media: our name, the processor's component, the tower's configuration, and its parts' types.
_KINDS = {
    "image": ("image", "image_processor", "vision_config", ["image"]),
    "video": ("video", "video_processor", "vision_config", ["video"]),
    "audio": ("speech", "feature_extractor", "audio_config", ["audio", "input_audio"]),
}
_QUESTION = "What is this?"
_POSITIONS = 4  # The last ones, which have seen all the others.
_EXACT_ERROR, _ROUNDED_ERROR = 2e-3, 0.25  # Of the logits' spread.


def is_native_model(config: PreTrainedConfig) -> bool:
    return type(config) in MODEL_FOR_MULTIMODAL_LM_MAPPING


def is_causal(config: PreTrainedConfig) -> bool:
    return type(config) in MODEL_FOR_CAUSAL_LM_MAPPING and not config.is_encoder_decoder


def import_native_model(name: str, revision: str | None, config: PreTrainedConfig) -> ModelDescription:
    """With a modality for each kind of media that its processor, its template and its towers all take."""
    if config.is_encoder_decoder or config.get_text_config() is config:
        raise refusal(name, config, "it holds no decoder-only language model")
    try:
        processor = load_processor(name, revision)
    except MultiTokenError as error:
        raise refusal(name, config, str(error).rstrip(".")) from error
    tokenizer = getattr(processor, "tokenizer", processor)
    template = processor.chat_template or tokenizer.chat_template
    if not template and (tekken := find_file(name, "tekken.json", revision)):
        require_package("mistral_common", needed_for=f"The chat template of {name}", install="mistral-common")
        template = convert_tekken_tokenizer(str(tekken)).chat_template
    if not template:
        raise refusal(name, config, "it has no chat template")
    template = template["default"] if isinstance(template, dict) else template
    if "bos_token" not in template and tokenizer("a").input_ids[0] == tokenizer.bos_token_id:
        template = "{{ bos_token }}" + template  # Its processor leaves that to the tokenizer.
    shared = {"encoder": name, "revision": revision, "projector": "native", "media_version": 2}
    specs = []
    for kind, (modality, component, tower, part_types) in _KINDS.items():
        if hasattr(processor, component) and getattr(answering_part(config), tower, None) is not None:
            token = str(getattr(processor, f"{kind}_token", None) or "")
            marks = {part: _written_for(part, token, processor, template) for part in part_types if token}
            if part := next((part for part, mark in marks.items() if mark), None):
                particulars = {
                    "builder": f"native:{kind}",
                    "name": modality,
                    "template_part": part,
                    "template_token": marks[part],
                }
                specs.append(ModalitySpec.parse({**shared, **particulars}))
    if not specs:
        raise refusal(name, config, "its chat template writes no token for a picture, a video or a sound")
    base = Base(name=name, revision=revision, native=True)
    return ModelDescription(base, tuple(specs), chat_template=template, is_import=True)


def _written_for(kind: str, token: str, processor: ProcessorMixin, template: str) -> str | None:
    """The token that the template writes for an item, with the two that open and close it, if there are any."""
    content = [{"type": "text", "text": "a"}, media_part(kind), {"type": "text", "text": "b"}, media_part(kind)]
    try:
        text = processor.tokenizer.apply_chat_template(
            [{"role": "user", "content": content}], chat_template=template, tokenize=False
        )
    except (TemplateError, TypeError):
        return None
    added = "|".join(
        re.escape(other) for other in processor.tokenizer.get_added_vocab() if other in text and other != token
    )
    framed = re.findall(f"(?:{added}){re.escape(token)}(?:{added})", text)
    if len(framed) == 2 and framed[0] == framed[1]:
        return framed[0]
    return token if text.count(token) == 2 else None


class _NoTower(nn.Module):
    """A `forward` may ask where its tower is, even with no media."""

    device = torch.device("cpu")


def parts_beside_lm(model: PreTrainedModel) -> dict[str, nn.Module]:
    """The towers and what connects them, by their paths."""
    parent, _, lm_name = language_model_path(model).rpartition(".")
    children = model.get_submodule(parent).named_children()
    return {f"{parent}.{name}".lstrip("."): part for name, part in children if name not in (lm_name, "lm_head")}


def without_towers(model: PreTrainedModel) -> PreTrainedModel:
    """The modalities have a copy of their own."""
    for path, part in parts_beside_lm(model).items():
        if isinstance(part, PreTrainedModel):
            model.set_submodule(path, _NoTower())
    return model


def needs_more_than_embeddings(config: PreTrainedConfig, processor: Processor) -> str | None:
    """Why a program that is given only embeddings could not run this model, if it could not."""
    text_config = config.get_text_config()
    if getattr(text_config, "hidden_size_per_layer_input", None):
        return "its language model looks up an input for each layer by each token's id"
    for name, modality in processor.modalities.items():
        if isinstance(modality, Native) and not modality.gives_only_embeddings:
            return f"it changes positions, attention or inner states for {name}"
    return None if is_causal(text_config) else "it holds no plain causal language model"


def causal_lm_of(model: PreTrainedModel) -> PreTrainedModel:
    """A stock causal LM that shares a native model's text weights."""
    lm = model.get_submodule(language_model_path(model))
    if lm.get_output_embeddings() is None:
        text_model = lm
        with torch.device("meta"):
            lm = AutoModelForCausalLM.from_config(text_model.config)
        setattr(lm, lm.base_model_prefix, text_model)
        lm.set_output_embeddings(model.get_output_embeddings())
        lm.config = text_model.config
    lm.generation_config = model.generation_config
    lm.config.tie_word_embeddings = lm.get_output_embeddings().weight is lm.get_input_embeddings().weight
    if not lm.config.tie_word_embeddings:
        lm.all_tied_weights_keys = {}
    for flag in ("is_loaded_in_4bit", "is_loaded_in_8bit", "is_quantized", "hf_quantizer", "quantization_method"):
        if hasattr(model, flag):
            setattr(lm, flag, getattr(model, flag))
    return lm


def as_plain_lm(lm: PreTrainedModel) -> PreTrainedModel:
    """For a program that runs only causal LMs. A native model's adapter is merged, and the model is used up."""
    if lm.config.get_text_config() is lm.config:
        return lm
    return causal_lm_of(lm.float().merge_and_unload() if hasattr(lm, "merge_and_unload") else lm)


def split_projector(model: PreTrainedModel, modality: str) -> dict[str, Tensor]:
    """The weights with which release 0.2 started the projector of a native model's own modality."""
    if (layers := PROJECTOR_LAYERS.get(model.config.model_type)) is None:  # Its encoder gives embeddings already.
        return {f"{modality}.mlps.0.0.weight": torch.eye(model.config.get_text_config().hidden_size)}
    return {
        f"{modality}.{ours}.{key}": weights
        for ours, theirs in layers.items()
        for key, weights in model.model.get_submodule(theirs).state_dict().items()
    }


@dataclass(frozen=True)
class StockAnswer:
    modality: Native
    contents: list[object]
    ids: list[int]  # With -1 for the media's tokens.
    logits: Tensor


@torch.no_grad()
def ask_stock_model(stock: PreTrainedModel, processor: Processor) -> Iterator[StockAnswer]:
    """About two items of each kind, since the second may depend on the first."""
    for modality in processor.modalities.values():
        if isinstance(modality, Native) and modality.settings.projector == "native":
            small, contents = modality.for_trials(), [modality.trial_content(seed) for seed in (0, 9)]
            parts: list[JsonValue] = [
                {**media_part(str(modality.settings.template_part))},
                {"type": "text", "text": _QUESTION},
            ]
            text = processor.prompt_builder.renderer.apply([{"role": "user", "content": [*parts, *parts]}], True)
            inputs = small.process(text, contents).to(stock.device, stock.dtype)
            ids = [-1 if token in modality.token_ids else token for token in inputs["input_ids"][0].tolist()]
            logits = stock(**inputs, use_cache=False).logits[0, -_POSITIONS:].float().cpu()
            yield StockAnswer(small, contents, ids, logits)


@torch.no_grad()
def check_import(model: MultimodalLM, expected: StockAnswer, *, exact: bool) -> None:
    modality, settings = expected.modality, expected.modality.settings
    parts = [part for content in expected.contents for part in (Item(settings.name, content, "trial"), _QUESTION)]
    processor = model.processor.with_settings(settings.name, settings.model_dump(include={"max_tiles"}))
    prompt = processor.prepare([Turn("user", parts)], Access())
    if [key if isinstance(key, int) else -1 for key in prompt.content_keys()] != expected.ids:
        raise refusal(str(settings.encoder), modality.config, f"its processor lays out {settings.name} in another way")
    batch = pad_left([prompt]).to(model.device)
    del batch["attention_mask"]
    logits = model(**batch).logits[0, -_POSITIONS:].float().cpu()
    error = float((logits - expected.logits).std() / expected.logits.std())
    if not error <= (_EXACT_ERROR if exact else _ROUNDED_ERROR):
        reason = f"with {settings.name} the logits differ from the stock model's by {error:.2g} of their spread"
        raise refusal(str(settings.encoder), modality.config, reason)


@torch.no_grad()
def check_text(model: MultimodalLM) -> None:
    """A model may do more with its ids than look up their embeddings."""
    ids = torch.arange(10, 14, device=model.device)[None]
    given = {"inputs_embeds": model.get_input_embeddings()(ids)}, {"input_ids": ids}
    ours, theirs = (model.lm(**inputs, use_cache=False).logits.float() for inputs in given)
    if (ours - theirs).std() > 0.05 * theirs.std():
        raise refusal(model.config.name_or_path, model.config, "given embeddings, its logits differ from those for ids")
