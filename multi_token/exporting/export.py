"""`export`, and its default format: the merged LM as an ordinary transformers folder beside the projectors."""

import json
from dataclasses import replace
from pathlib import Path

import torch
from safetensors import safe_open
from transformers import AutoModelForCausalLM

from multi_token.checkpoints.describe import describe_checkpoint
from multi_token.checkpoints.manifest import model_inputs
from multi_token.checkpoints.write import render_card, write_checkpoint
from multi_token.errors import MultiTokenError
from multi_token.exporting import to_gguf, to_transformers
from multi_token.exporting.targets import check_export
from multi_token.exporting.trials import Export, Gap
from multi_token.loading import hardware
from multi_token.loading.builder import DescribedModel, ResolvedModel, resolve
from multi_token.loading.description import Base
from multi_token.loading.native import as_plain_lm, needs_more_than_embeddings
from multi_token.modalities import pretrained
from multi_token.outputs import claim_folder, refuse_inputs
from multi_token.settings.loading import ExportSettings

_TOLERANCES = {32: 2e-3, 16: 0.25}
_USAGE = (
    "Merging changed a logit by at most {:.2g}. The folder is a checkpoint too, and vLLM can run its LM. "
    "llama.cpp will not run the projectors in it: for that, use --format gguf."
)


@torch.no_grad()
def _write_lm(resolved: ResolvedModel, settings: ExportSettings, folder: Path) -> Export:
    description = resolved.description
    if description.base.native and (reason := needs_more_than_embeddings(resolved.config, resolved.processor)):
        raise MultiTokenError(f"This model has no language model that runs alone: {reason}. Use --format transformers.")
    numbers = hardware.for_export(settings.load_bits)
    model = DescribedModel.build(resolved, numbers, torch.device("cpu"))
    probe = torch.arange(min(32, model.processor.vocabulary))[None]
    before = model(probe).logits.float()
    if description.adapter:
        model.lm = model.lm.merge_and_unload()
    model.lm = as_plain_lm(model.lm) if description.base.native else model.lm
    model.lm.generation_config = model.generation_config
    model.lm.save_pretrained(folder)
    _index_weights(folder)
    changes = pretrained.load_part(AutoModelForCausalLM, str(folder), None, what="the export")(probe).logits - before
    gap = Gap("text", 0, float(changes.abs().max()), float(changes.std() / before.std()))
    gap.enforce(_TOLERANCES[numbers.bits], "transformers")
    card = render_card(
        model, description, {"exported_from": settings.model_lora_path, "largest_logit_change": gap.logits}
    )
    exported = replace(description, base=Base(name="."), base_projectors=frozenset(), adapter=None, weights_folder=None)
    write_checkpoint(model, exported, folder, card=card)
    return Export(settings.output_dir, [gap], _USAGE.format(gap.logits))


def _index_weights(folder: Path) -> None:
    """Without an index, vLLM takes every safetensors file for the model's, the projectors' too."""
    single = folder / "model.safetensors"
    if single.exists():  # Shards come with an index.
        with safe_open(single, "pt") as weights:
            index = {"metadata": {}, "weight_map": dict.fromkeys(weights.keys(), single.name)}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2) + "\n")


_WRITERS = {"lm": _write_lm, "transformers": to_transformers.write, "gguf": to_gguf.write}


def export(settings: ExportSettings) -> Export:
    if settings.llama_server and settings.format != "gguf":
        raise MultiTokenError("--llama_server needs --format gguf.")
    with claim_folder(settings.output_dir) as output:
        if taken := [name for name in output.contents() if name not in output.recovered]:
            raise MultiTokenError(f"{output.path} is not empty: it holds {taken[0]}. Choose another --output_dir.")
        resolved = resolve(describe_checkpoint(settings), torch.device("cpu"))
        refuse_inputs([output.path / name for name in output.recovered], model_inputs(resolved.description))
        if hardware.is_published_quantized(resolved.config):
            raise MultiTokenError(
                f"{resolved.description.base.name} was published quantised, and merging into it would lose what was "
                "learned. Name the unquantised model with --model_name_or_path."
            )
        if settings.format != "lm":
            check_export(resolved, "llama.cpp" if settings.format == "gguf" else "transformers")
        with output.staging() as staging:
            write = _WRITERS[settings.format]
            report = write(resolved, settings.model_copy(update={"output_dir": output.path}), staging)
            output.publish(staging, replacing=output.recovered)
    return report
