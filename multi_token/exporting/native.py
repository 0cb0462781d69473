"""A tuned native model as the class that it came in, and as a peft adapter for that class."""

import copy
import shutil
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForMultimodalLM

from multi_token.errors import MultiTokenError
from multi_token.exporting import chat_templates
from multi_token.loading.builder import DescribedModel
from multi_token.modalities import pretrained
from multi_token.modalities.native import Native, NativeImage, language_model_path, load_processor


def write_adapter(model: DescribedModel, folder: Path) -> bool:
    """Writes one only if it holds all that was learned."""
    towers_learned = any(encoder.tuning for encoder in model.processor.encoders.values())
    if not model.has_adapter or towers_learned or model.origin.weights_folder:
        return False
    model.lm.active_peft_config.base_model_name_or_path = model.base_name
    model.lm.save_pretrained(folder, save_embedding_layers=False)
    return True


def write_native_model(model: DescribedModel, folder: Path, dtype: torch.dtype) -> None:
    """For a model whose adapters are merged. It is used up."""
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
