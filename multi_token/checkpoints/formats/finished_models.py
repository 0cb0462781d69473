"""Imports transformers' own vision and audio models, as encoder, projector and LM."""

import math

from transformers import AutoProcessor, AutoTokenizer, PreTrainedConfig

from multi_token.errors import MultiTokenError
from multi_token.loading.description import Base, ModelDescription
from multi_token.loading.finished_models import PROJECTOR_LAYERS, beyond_splicing
from multi_token.modalities import pretrained
from multi_token.modalities.image import load_image_processor
from multi_token.settings.modalities import ModalitySpec
from multi_token.settings.text import read_json_object


def import_finished_model(name: str, revision: str | None, config: PreTrainedConfig) -> ModelDescription:
    if reason := beyond_splicing(config):
        raise MultiTokenError(
            f"{name} is a {config.model_type} model, which cannot be imported: {reason}. "
            "Its tower can still be the encoder of another language model."
        )
    tokenizer = pretrained.load_part(AutoTokenizer, name, revision, what="a tokenizer")
    if config.model_type in PROJECTOR_LAYERS:
        own = _llava_settings(config) if config.model_type == "llava" else _smol_settings(name, revision, config)
        own = {"builder": "image", "name": "image", "template_part": "image", **own}
    else:
        own = _spliced_settings(name, revision)
    unchanged = {"pooling": "none", "normalize_features": False, "scale_tokens": False}
    spec = ModalitySpec.parse({"encoder": name, "revision": revision, **unchanged, **own})
    processor_template = pretrained.find_file(name, "chat_template.json", revision)
    template = (
        str(read_json_object(processor_template)["chat_template"]) if processor_template else tokenizer.chat_template
    )
    if template and "bos_token" not in template and tokenizer("a").input_ids[0] == tokenizer.bos_token_id:
        template = "{{ bos_token }}" + template  # Its processor leaves that to the tokenizer.
    base = Base(name=name, revision=revision)
    projectors = frozenset({spec.name})
    return ModelDescription(base, (spec,), base_projectors=projectors, chat_template=template, is_import=True)


def _spliced_settings(name: str, revision: str | None) -> dict[str, object]:
    """Our projector starts as the identity, since the model's own is part of its encoder."""
    processor = pretrained.load_part(AutoProcessor, name, revision, what="its processor")
    kind = "image" if hasattr(processor, "image_processor") else "audio"
    if not (token := getattr(processor, f"{kind}_token", None)):
        raise MultiTokenError(f"{name} cannot be imported: its processor has no token that stands for {kind}.")
    return {
        "builder": f"spliced:{kind}",
        "name": "image" if kind == "image" else "speech",
        "template_part": kind,
        "template_token": str(token),
        "projector_layers": 1,
        "projector_bias": False,
    }


def _smol_settings(name: str, revision: str | None, config: PreTrainedConfig) -> dict[str, object]:
    processor = load_image_processor(name, revision)
    tiles_a_side = math.ceil(processor.size["longest_edge"] / processor.max_image_size["longest_edge"])
    return {
        "max_tiles": tiles_a_side**2 if processor.do_image_splitting else 1,
        "projector": "pixel_shuffle",
        "factor": config.scale_factor,
        "projector_layers": 1,
        "projector_bias": False,
        "processor_options": {"do_image_splitting": False},
        "before": "<fake_token_around_image><global-img>",
        "after": "<fake_token_around_image>",
    }


def _llava_settings(config: PreTrainedConfig) -> dict[str, object]:
    one_layer = isinstance(config.vision_feature_layer, int)
    if not one_layer or config.vision_feature_select_strategy != "default" or config.projector_hidden_act != "gelu":
        raise MultiTokenError("Only LLaVA-1.5's layout can be imported: one CLIP layer, no class token, a GELU MLP.")
    layer = config.vision_feature_layer
    # Counted from the front, the last layer is taken before any final norm, as LLaVA takes it.
    layer = config.vision_config.num_hidden_layers if layer == -1 else layer
    return {"layer": layer, "projector_bias": config.multimodal_projector_bias}
