"""Writes a model as a checkpoint: whole, or not at all."""

import copy
import json
import shutil
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import torch
import yaml
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from multi_token.checkpoints.manifest import (
    ADAPTER,
    CARD,
    CHECKPOINT_NAMES,
    ENCODERS,
    MANIFEST,
    PROJECTORS,
    QUESTIONS,
    TUNED_ENCODERS,
    UNFINISHED,
    WEIGHTS_FOLDER,
    Manifest,
    model_inputs,
    own_files,
    read_manifest,
    verify_files,
)
from multi_token.digests import file_hash
from multi_token.errors import MultiTokenError
from multi_token.loading.builder import DescribedModel
from multi_token.loading.description import Adapter, ModelDescription, is_adapter_weight, name_without_adapter
from multi_token.modalities.encoder import Encoder
from multi_token.model import MultimodalLM
from multi_token.outputs import claim_folder, refuse_inputs
from multi_token.settings.modalities import ModalitySpec


def save_model(model: DescribedModel, folder: Path) -> None:
    """Replaces an earlier checkpoint in the folder, and no other file."""
    model.check_projectors()
    description = model.describe()
    with claim_folder(folder) as output:
        earlier = own_files(folder)
        # The model's own checkpoint may be replaced, since it has been read. Its base and encoders are still needed.
        needed = replace(description, tokenizer_folder=None, weights_folder=None, adapter=None)
        refuse_inputs([folder / name for name in earlier], model_inputs(needed))
        output.refuse_foreign(CHECKPOINT_NAMES, earlier)
        with output.staging() as staging:
            card = render_card(model, description, {"saved_from": "Python"})
            write_checkpoint(model, description, staging, card=card)
            output.publish(staging, replacing=[*earlier, UNFINISHED])


def write_checkpoint(
    model: MultimodalLM,
    description: ModelDescription,
    folder: Path,
    *,
    card: str,
    weights: Mapping[str, Tensor] | None = None,
) -> None:
    """Fills a staging folder. The manifest lists every file that is in it by the end.

    `weights`, by the model's parameter names, stand in for parameters that are sharded across ranks.
    """
    weights = dict(model.named_parameters(remove_duplicate=False)) if weights is None else weights
    projectors = {
        f"{name}.{key}": _as_stored(weights.get(f"projectors.{index}.{key}", value))
        for index, (name, projector) in enumerate(model.named_projectors().items())
        if name not in description.base_projectors
        for key, value in projector.state_dict(keep_vars=True).items()
    }
    _write_tensors(projectors, folder / PROJECTORS)
    encoders = model.processor.encoders
    tuned = {name: encoder.tuning for name, encoder in encoders.items() if encoder.tuning}
    if tuned:
        _write_tensors(_tuned_weights(encoders, weights), folder / TUNED_ENCODERS)
    lm_weights = {key.removeprefix("lm."): value for key, value in weights.items() if key.startswith("lm.")}
    if adapter := Adapter.on(model.lm, lm_weights) or description.adapter:
        _write_adapter(adapter, description.base.name, folder)
    if description.lm_changed:
        _write_lm(model, lm_weights, folder / WEIGHTS_FOLDER)
    elif description.weights_folder:
        shutil.copytree(description.weights_folder, folder / WEIGHTS_FOLDER, copy_function=shutil.copyfile)
    model.processor.prompt_builder.tokenizer.save_pretrained(folder)
    checksums = {name: encoder.checksum for name, encoder in encoders.items() if encoder.tuning != "full"}
    (folder / ENCODERS).write_text(json.dumps(checksums, indent=2) + "\n")
    if questions := model.processor.questions:
        (folder / QUESTIONS).write_text(json.dumps(questions, indent=2) + "\n")
    manifest = Manifest(
        base=description.base,
        modalities=[
            ModalitySpec.parse(modality.settings.model_dump()) for modality in model.processor.modalities.values()
        ],
        tuned_encoders=tuned,
        answer_form=model.processor.answer_form,
        prompt_style=description.prompt_style,
        base_projectors=sorted(description.base_projectors),
    )
    _seal(folder, manifest, card)


def _as_stored(weight: Tensor) -> Tensor:
    """A copy, since safetensors refuses weights that are tied."""
    return weight.to(torch.float32 if weight.is_floating_point() else weight.dtype, copy=True)


def copy_checkpoint(source: Path, folder: Path, *, card: str) -> None:
    """As `write_checkpoint`, for a model that has been saved before."""
    verify_files(source, manifest := read_manifest(source / MANIFEST))
    for name in manifest.files.keys() - {CARD}:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source / name, folder / name)
    _seal(folder, manifest, card)


def _seal(folder: Path, manifest: Manifest, card: str) -> None:
    (folder / CARD).write_text(card, encoding="utf-8")
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    hashes = {path.relative_to(folder).as_posix(): file_hash(path) for path in files}
    listing = manifest.model_copy(update={"files": hashes})
    (folder / MANIFEST).write_text(listing.model_dump_json(indent=2) + "\n", encoding="utf-8")


def _tuned_weights(encoders: Mapping[str, Encoder], weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {
        f"{name}.{key}": weights.get(f"encoders.{index}.networks.{key}", value).clone()
        for index, (name, encoder) in enumerate(encoders.items())
        for key, value in encoder.stored_state().items()
    }


def _write_adapter(adapter: Adapter, base: str, folder: Path) -> None:
    _write_tensors(adapter.weights, folder / ADAPTER)
    config = copy.copy(adapter.config)
    config.base_model_name_or_path = base
    config.save_pretrained(str(folder))


def _write_lm(model: MultimodalLM, weights: Mapping[str, Tensor], folder: Path) -> None:
    everything = {**model.lm.state_dict(), **{name: weight.detach() for name, weight in weights.items()}}
    state = {name_without_adapter(name): value for name, value in everything.items() if not is_adapter_weight(name)}
    _refuse_empty(state)
    model.stock_lm.save_pretrained(folder, state_dict=state)


def _refuse_empty(tensors: Mapping[str, Tensor]) -> None:
    for key, tensor in tensors.items():
        if tensor.numel() == 0:
            raise MultiTokenError(f"{key} is empty, as a shard that was not gathered is. Nothing was saved.")


def _write_tensors(tensors: Mapping[str, Tensor], path: Path) -> None:
    _refuse_empty(tensors)
    save_file({key: value.detach().cpu().contiguous() for key, value in tensors.items()}, path, {"format": "pt"})
    with safe_open(path, "pt") as written:
        if any(written.get_slice(key).get_shape() != list(value.shape) for key, value in tensors.items()):
            raise MultiTokenError(f"{path} does not read back as it was written.")


def render_card(
    model: MultimodalLM, description: ModelDescription, facts: Mapping[str, object], *, picture: str = ""
) -> str:
    header: dict[str, object] = {"library_name": "multi_token", "tags": ["multimodal"]}
    if not Path(description.base.name).is_dir():  # The hub refuses a card whose base is not a hub id.
        header["base_model"] = description.base.name
    lines = ["---", yaml.safe_dump(header).strip(), "---", "", "# A multi_token model", ""]
    lines += [f"Base model: `{description.base.name}`.", ""]
    lines += [
        "| Modality | Encoder | Projector | Placeholder | Data key | Transcript | Encoder training |",
        "|---" * 7 + "|",
    ]
    for modality in model.processor.modalities.values():
        settings = modality.settings
        cells = [
            f"`{value}`"
            for value in (settings.name, settings.encoder, settings.projector, settings.placeholder, settings.data_key)
        ]
        cells.append("on" if modality.transcribes else "off")
        cells.append(model.processor.encoders[settings.name].tuning or "frozen")
        lines.append("| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |")
    lines += ["", "```sh", "multi-token serve --model_lora_path FOLDER_OR_HUB_ID", "```", "", "## How it was made", ""]
    lines += ["```yaml", yaml.safe_dump(dict(facts), sort_keys=False, allow_unicode=True).strip(), "```"]
    return "\n".join([*lines, *(["", f"![Losses and scores by step]({picture})"] if picture else []), ""])
