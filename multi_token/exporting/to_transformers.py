"""`export --format transformers`: a whole model as one of transformers' own classes, with its processor."""

import copy
import gc
import math
import shutil
from pathlib import Path

import torch
import transformers as tf
from torch import Tensor
from torch.nn import functional
from transformers import AutoConfig, AutoModelForMultimodalLM, AutoProcessor

from multi_token.errors import MultiTokenError
from multi_token.exporting import chat_templates, trials
from multi_token.exporting.trials import Answer, Export, Gap, Trial
from multi_token.loading import hardware
from multi_token.loading.builder import DescribedModel, ResolvedModel
from multi_token.loading.native import PROJECTOR_LAYERS
from multi_token.modalities import pretrained
from multi_token.modalities.image import Picture
from multi_token.modalities.native import Native, NativeImage, answering_part, language_model_path, load_processor
from multi_token.modalities.whisper import Whisper
from multi_token.model import MultimodalLM
from multi_token.projectors import Projector
from multi_token.projectors.mlp import TOKEN_EPSILON
from multi_token.settings.loading import ExportSettings

_TOLERANCES = {32: 2e-3, 16: 0.15}
_USAGE = "Load it with transformers' AutoModelForMultimodalLM and AutoProcessor, and use apply_chat_template."
Stock = tuple[tf.PreTrainedModel, tf.ProcessorMixin]  # The model is still on the meta device.


def write(resolved: ResolvedModel, settings: ExportSettings, folder: Path) -> Export:
    numbers = hardware.for_export(settings.load_bits)
    model = DescribedModel.build(resolved, numbers, torch.device("cpu"))
    given = [trials.text_trial()]
    # Voxtral's processor takes sound only through a library of its own.
    kinds = {
        modality.media_type for modality in model.processor.modalities.values() if model.config.model_type != "voxtral"
    }
    for kind in sorted(kinds - {"video"}):
        media = trials.picture((701, 433)) if kind == "image" else trials.clip()
        given += [Trial(kind, media), Trial(f"text, then {kind}", media, "Look: ")]
    expected = [trials.our_answer(model, trial) for trial in given]
    is_native, usage = resolved.description.base.native, _USAGE
    if is_native and write_adapter(model, folder / "adapter"):
        usage += " The folder `adapter` holds the same as a peft adapter for the base."

    if model.has_adapter:
        model.lm = model.lm.merge_and_unload()
    for encoder in model.processor.encoders.values():
        encoder.merge_adapter()
    with pretrained.quiet_library():
        (write_native_model if is_native else write_stock_model)(model, folder, numbers.dtype)
    del model
    gc.collect()
    gaps = [gap.enforce(_TOLERANCES[numbers.bits], "transformers") for gap in _gaps(folder, given, expected, is_native)]
    return Export(settings.output_dir, gaps, usage)


@torch.no_grad()
def _gaps(folder: Path, given: list[Trial], expected: list[Answer], is_native: bool) -> list[Gap]:
    name, what, gaps = str(folder), "the export", []
    config = answering_part(pretrained.load_part(tf.AutoConfig, name, None, what=what))
    stock, report = pretrained.load_part(
        AutoModelForMultimodalLM, name, None, what=what, config=config, output_loading_info=True
    )
    pretrained.refuse_missing(report["missing_keys"], name, what)
    pillow = {"backend": "pil"} if given[-1].media_type == "image" and not is_native else {}
    processor = pretrained.load_part(AutoProcessor, name, None, what=what, **pillow)
    item_tokens = {getattr(config, f"{kind}_token_id", None) for kind in ("image", "audio")}
    for trial, ours in zip(given, expected, strict=True):
        part: dict[str, object] = {"type": trial.media_type, trial.media_type: trial.media}
        messages = trial.messages(None if trial.media is None else part)
        text = processor.tokenizer.apply_chat_template(
            messages, chat_template=processor.chat_template, add_generation_prompt=True, tokenize=False
        )
        media = {"images" if trial.media_type == "image" else "audio": [trial.media]} if trial.media is not None else {}
        inputs = processor(text=[text], **media, add_special_tokens=False, return_tensors="pt")
        ids = [-1 if token in item_tokens else token for token in inputs["input_ids"][0].tolist()]
        logits = stock(**inputs.to(stock.dtype), use_cache=False).logits[0, -1, : len(ours.logits)].float()
        gaps.append(trials.gap_of(trial, trials.differing(ours.ids, ids), logits - ours.logits, ours))
    return gaps


def write_stock_model(model: MultimodalLM, folder: Path, dtype: torch.dtype) -> None:
    """For a model with one modality that the target can run, and no adapters. It is used up."""
    ((name, modality),) = model.processor.modalities.items()
    projector, lm = model.named_projectors()[name], model.lm
    generation = copy.deepcopy(model.generation_config)
    generation.max_new_tokens = 256
    if isinstance(modality, Picture) and modality.settings.template_part:
        stock, processor = _its_own_class(model, modality, projector)
    else:
        tokenizer, token = _with_item_token(model, "<image>" if isinstance(modality, Picture) else "<audio>")
        generation.suppress_tokens = [tokenizer.convert_tokens_to_ids(token)]
        template = chat_templates.for_transformers(
            model.processor.prompt_builder, modality.settings.before + token + modality.settings.after
        )
        if isinstance(modality, Picture):
            stock, processor = _as_llava(lm, modality, projector, tokenizer, token)
        else:
            assert isinstance(modality, Whisper)
            stock, processor = _as_moss(lm, modality, projector, tokenizer, token)
        processor.chat_template = template
    stock.set_submodule(language_model_path(stock), lm.base_model)
    stock.lm_head = lm.get_output_embeddings()
    stock.generation_config = generation
    is_tied = stock.lm_head.weight is lm.get_input_embeddings().weight
    stock.config.tie_word_embeddings = stock.config.get_text_config().tie_word_embeddings = is_tied
    for config in (stock.config, *(getattr(stock.config, part) for part in stock.config.sub_configs)):
        config.dtype = dtype
    stock.to(dtype).save_pretrained(folder)
    processor.tokenizer.padding_side = processor.tokenizer.init_kwargs["padding_side"] = "left"  # Or it is not saved.
    processor.tokenizer.pad_token = processor.tokenizer.pad_token or processor.tokenizer.eos_token
    processor.save_pretrained(folder)


def _empty(config: tf.PreTrainedConfig) -> tf.PreTrainedModel:
    with torch.device("meta"):
        return tf.AutoModelForMultimodalLM.from_config(copy.deepcopy(config))


def _image_processor(modality: Picture, **options: object) -> tf.BaseImageProcessor:
    values = {**modality.image_processor.to_dict(), **modality.settings.processor_options, **options}
    return type(modality.image_processor).from_dict(values)


def _its_own_class(model: MultimodalLM, modality: Picture, projector: Projector) -> Stock:
    source = str(modality.settings.encoder)
    revision = modality.settings.revision
    stock = _empty(config := pretrained.load_part(tf.AutoConfig, source, revision, what="a configuration"))
    setattr(stock.model, "vision_model" if modality.tiles_itself else "vision_tower", modality.encoder)
    for ours, theirs in PROJECTOR_LAYERS[config.model_type].items():
        stock.model.set_submodule(theirs, projector.get_submodule(ours))
    processor = pretrained.load_part(tf.AutoProcessor, source, revision, what="its processor")
    if modality.tiles_itself and modality.settings.max_tiles > 1:
        processor.image_processor = _image_processor(
            modality, do_image_splitting=True, size={"longest_edge": modality.tiled_edge}
        )
    else:
        processor.image_processor = _image_processor(modality)
    processor.chat_template = chat_templates.for_transformers(model.processor.prompt_builder, "")
    return stock, processor


def _with_item_token(model: MultimodalLM, token: str) -> tuple[tf.PreTrainedTokenizerBase, str]:
    """The stock classes find media by a token of their own. Its new row is the mean one, which never leads."""
    ours, lm = model.processor.prompt_builder.tokenizer, model.lm
    while token in ours.get_vocab():
        token = f"<{token}>"
    backend = copy.deepcopy(ours.backend_tokenizer)
    backend.post_processor = None  # The template writes every special token.
    names = {
        name: value
        for name, value in ours.special_tokens_map.items()
        if name in ("bos_token", "eos_token", "pad_token", "unk_token")
    }
    tokenizer = tf.PreTrainedTokenizerFast(tokenizer_object=backend, model_max_length=model.processor.context, **names)
    tokenizer.add_tokens([token], special_tokens=True)
    if len(tokenizer) > (rows := lm.config.vocab_size):
        lm.resize_token_embeddings(len(tokenizer), mean_resizing=False)
        for table in (lm.get_input_embeddings().weight, lm.get_output_embeddings().weight):
            table.data[rows:] = table.data[:rows].mean(0)
    return tokenizer, token


def _mlp_weights(projector: Projector, width: int, gain: float = 1.0) -> dict[str, Tensor]:
    """The stock hidden layer is as wide as the LM, and zeros fill it up."""
    first, second = (dict(projector.get_submodule(path).named_parameters()) for path in ("mlps.0.0", "mlps.0.2"))
    spare = width - len(first["weight"])
    return {
        "linear_1.weight": functional.pad(first["weight"], (0, 0, 0, spare)),
        "linear_1.bias": functional.pad(first.get("bias", torch.zeros(width - spare)), (0, spare)),
        "linear_2.weight": functional.pad(second["weight"], (0, spare)) * gain,
        "linear_2.bias": second.get("bias", torch.zeros(width)) * gain,
    }


def _as_llava(
    lm: tf.PreTrainedModel, modality: Picture, projector: Projector, tokenizer: tf.PreTrainedTokenizerBase, token: str
) -> Stock:
    strategy = "default" if modality.extra_tokens else "full"  # The first drops a class token.
    config = tf.LlavaConfig(
        vision_config=modality.encoder.config,
        text_config=lm.config,
        image_token_index=tokenizer.convert_tokens_to_ids(token),
        image_seq_length=modality.rows,
        vision_feature_layer=modality.settings.layer,
        vision_feature_select_strategy=strategy,
    )
    stock = _empty(config)
    stock.model.vision_tower = modality.encoder
    stock.model.multi_modal_projector.load_state_dict(_mlp_weights(projector, lm.config.hidden_size), assign=True)
    patch = config.vision_config.patch_size
    return stock, tf.LlavaProcessor(
        _image_processor(modality),
        tokenizer,
        patch,
        strategy,
        image_token=token,
        num_additional_image_tokens=modality.extra_tokens,
    )


def _as_moss(
    lm: tf.PreTrainedModel, modality: Whisper, projector: Projector, tokenizer: tf.PreTrainedTokenizerBase, token: str
) -> Stock:
    if not hasattr(tf, "MossTranscribeDiarizeConfig") or not hasattr(lm.config, "rms_norm_eps"):
        raise MultiTokenError(
            "A speech export needs a transformers that has MossTranscribeDiarize, and an LM with RMS norms."
        )
    whisper, width, factor = modality.encoder.config, lm.config.hidden_size, modality.settings.factor
    audio = {
        "num_mel_bins": whisper.num_mel_bins,
        "num_hidden_layers": whisper.encoder_layers,
        "num_attention_heads": whisper.encoder_attention_heads,
        "intermediate_size": whisper.encoder_ffn_dim,
        "hidden_size": whisper.d_model,
    }
    config = tf.MossTranscribeDiarizeConfig(
        audio_config=audio,
        text_config=lm.config,
        audio_token_id=tokenizer.convert_tokens_to_ids(token),
        projector_hidden_act="gelu",
        audio_merge_size=factor,
    )
    stock = _empty(config)
    stock.model.audio_tower.load_state_dict(modality.encoder.state_dict(), assign=True)
    # Its norm has the LM's epsilon, which is ours once the input is scaled to match.
    weights = _mlp_weights(projector, width, gain=math.sqrt(lm.config.rms_norm_eps / TOKEN_EPSILON))
    weights |= {"norm.weight": projector.get_parameter("scale"), "norm.bias": torch.zeros(width)}
    stock.model.multi_modal_projector.load_state_dict(weights, assign=True)
    extractor = tf.MossTranscribeDiarizeFeatureExtractor(feature_size=whisper.num_mel_bins)
    tokens = dict.fromkeys(("audio_token", "audio_bos_token", "audio_eos_token"), token)
    return stock, tf.MossTranscribeDiarizeProcessor(
        extractor,
        tokenizer,
        **tokens,
        audio_tokens_per_second=50 / factor,
        audio_merge_size=factor,
        time_marker_every_seconds=0,
    )


def write_adapter(model: DescribedModel, folder: Path) -> bool:
    """A peft adapter for a native model's own class. It is written only if it holds all that was learned."""
    towers_learned = any(encoder.tuning for encoder in model.processor.encoders.values())
    if not model.has_adapter or towers_learned or model.origin.weights_folder:
        return False
    model.lm.active_peft_config.base_model_name_or_path = model.base_name
    model.lm.save_pretrained(folder, save_embedding_layers=False)
    return True


def write_native_model(model: DescribedModel, folder: Path, dtype: torch.dtype) -> None:
    """A native model, with its adapters merged, as the class that it came in. It is used up."""
    native_modalities = [modality for modality in model.processor.modalities.values() if isinstance(modality, Native)]
    stock, settings = model.lm, native_modalities[0].settings
    parent, _, text_model = language_model_path(stock).rpartition(".")
    for name, part in native_modalities[0].encoder.get_submodule(parent).named_children():
        if name != text_model:
            stock.get_submodule(parent).register_module(name, part)
    stock.to(dtype)

    source, revision = str(settings.encoder), settings.revision
    config = pretrained.load_part(AutoConfig, source, revision, what="a configuration")
    if hasattr(config, "thinker_config"):  # Other programs look for the thinker inside a whole model.
        config.enable_audio_output, config.thinker_config = False, stock.config
        with torch.device("meta"):
            whole = AutoModelForMultimodalLM.from_config(copy.deepcopy(config))
        whole.thinker, stock = stock, whole
        if voices := pretrained.find_file(source, "spk_dict.pt", revision):
            shutil.copyfile(voices, folder / voices.name)
    stock.save_pretrained(folder)

    processor = load_processor(source, revision)  # One that has been called would save that call's padding.
    if not processor.tokenizer.eos_token:
        processor.tokenizer = copy.deepcopy(model.processor.prompt_builder.tokenizer)
    for modality in native_modalities:
        part = getattr(
            processor, {"audio": "feature_extractor"}.get(modality.media_type, f"{modality.media_type}_processor")
        )
        tiling = modality.tiling() if isinstance(modality, NativeImage) else {}
        for name, value in {**tiling, **modality.settings.processor_options}.items():
            if not hasattr(part, name):
                raise MultiTokenError(f"The processor's files have no place for {name}, of processor_options.")
            setattr(part, name, value)
    processor.chat_template = chat_templates.for_transformers(model.processor.prompt_builder, "")
    processor.save_pretrained(folder)
    processor.tokenizer.chat_template = processor.chat_template
    processor.tokenizer.save_pretrained(folder)
    if vocabulary := pretrained.find_file(source, "tekken.json", revision):  # Mistral's own library reads only this.
        shutil.copyfile(vocabulary, folder / "tekken.json")
