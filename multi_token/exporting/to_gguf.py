"""`export --format gguf`."""

import functools
import gc
import shlex
import shutil
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch

from multi_token.errors import MultiTokenError
from multi_token.exporting import chat_templates, llama_server, trials
from multi_token.exporting.trials import Answer, Export, Gap, Trial
from multi_token.llama_cpp import conversion
from multi_token.llama_cpp.conversion import KINDS
from multi_token.llama_cpp.mmproj import write_mmproj
from multi_token.llama_cpp.tokenizer import add_tokenizer
from multi_token.loading import hardware
from multi_token.loading.builder import DescribedModel, ResolvedModel
from multi_token.loading.native import as_plain_lm
from multi_token.modalities.image import Picture
from multi_token.modalities.native import NativeImage
from multi_token.settings.loading import ExportSettings

_TOLERANCES = {32: 0.03, 16: 0.03, 8: 0.2}
_BUILDS = (
    "It runs in llama.cpp b9222, the oldest build that has been tried. For our very answers it needs one that resizes "
    "as Pillow does and adds no silence to a clip: from pull request 26536 on, and tried at commit f5e6915c2."
)
_UNCHECKED = (
    "This export is unchecked, since llama-server is not installed. To check it, install llama.cpp and export again, "
    "with --llama_server if the program is not on the PATH."
)


@dataclass(frozen=True)
class _Fault:
    """One of older builds, with what the server is asked and what ours is given to tell it from a faulty export."""

    message: str
    theirs: Trial
    ours: Answer


@dataclass(frozen=True)
class _Case:
    trial: Trial
    ours: Answer
    fault: _Fault | None = None


def write(resolved: ResolvedModel, settings: ExportSettings, folder: Path) -> Export:
    bits = settings.load_bits or 16
    program = shutil.which(settings.llama_server or "llama-server")
    if bits == 4:
        raise MultiTokenError("Export with --load_bits 16, and give the result to llama-quantize for fewer than 8.")
    if settings.llama_server and not program:
        raise MultiTokenError(f"--llama_server {settings.llama_server} is not a program.")
    files = [f"{name}-{KINDS[bits].name}.gguf" for name in ("model", "mmproj")]
    cases = _write_files(resolved, [folder / file for file in files], bits, with_cases=bool(program))
    gc.collect()
    context = conversion.context_of(resolved.config.get_text_config())

    def command(program: str, place: Path) -> list[str]:
        return [program, "-m", str(place / files[0]), "--mmproj", str(place / files[1])]

    usage = f"Run it with:\n  {shlex.join(command('llama-server', settings.output_dir))} --jinja\n{_BUILDS}"
    if not program:
        return Export(settings.output_dir, [], usage, [_UNCHECKED])
    longest = min(context, 2 * max(len(case.ours.ids) for case in cases) + 256)
    threads = ["--threads", str(torch.get_num_threads())]
    with llama_server.started([*command(program, folder), "--jinja", "-c", str(longest), *threads]) as server:
        results = [_check(server, case, _TOLERANCES[bits]) for case in cases]
    return Export(settings.output_dir, [gap for gap, _ in results], usage, [fault for _, fault in results if fault])


def _write_files(resolved: ResolvedModel, files: list[Path], bits: int, *, with_cases: bool) -> list[_Case]:
    model = DescribedModel.build(resolved, hardware.for_export(32), torch.device("cpu"))
    cases = _cases(model) if with_cases else []
    prompt_builder = model.processor.prompt_builder
    for encoder in model.processor.encoders.values():
        encoder.merge_adapter()
    template = chat_templates.for_llama_cpp(prompt_builder)
    vocabulary = functools.partial(
        add_tokenizer, prompt_builder=prompt_builder, rows=model.processor.vocabulary, chat_template=template
    )
    conversion.write_lm(conversion.without_wrapper(as_plain_lm(model.lm)), files[0], bits, vocabulary)
    write_mmproj(model, files[1], bits)
    return cases


def _cases(model: DescribedModel) -> list[_Case]:
    cases = [_Case(text := trials.text_trial(), trials.our_answer(model, text))]
    for modality in model.processor.modalities.values():
        if isinstance(modality, Picture | NativeImage):
            trial = Trial("a picture", trials.grainy_picture())
            size = (modality.tiled_edge, modality.tile_size[1]) if modality.tiles_itself else modality.tile_size
            fitting = Trial("a picture that needs no resizing", trials.picture(size))
            fault = _Fault("does not resize pictures as Pillow does", fitting, trials.our_answer(model, fitting))
        else:
            trial = Trial("a clip", clip := trials.clip(), "Listen: ")
            padded = replace(trial, media=np.pad(clip, (0, 31 * trials.RATE - len(clip))))
            message = "adds 30 seconds of silence after a short clip"
            fault = _Fault(
                message, replace(trial, name="a clip, and silence after it"), trials.our_answer(model, padded)
            )
        cases.append(_Case(trial, trials.our_answer(model, trial), fault))
    return cases


def _check(server: llama_server.LlamaServer, case: _Case, tolerance: float) -> tuple[Gap, str | None]:
    gap = _gap(server, case.trial, case.ours)
    if not case.fault or not (gap.token_ids or gap.relative > tolerance):
        return gap.enforce(tolerance, "llama-server"), None
    apart = _gap(server, case.fault.theirs, case.fault.ours).enforce(tolerance, "llama-server")
    return apart, (
        f"The files are right, but llama-server {server.build()} {case.fault.message}, so it may answer worse. "
        f"Use a newer build. With {gap}."
    )


def _gap(server: llama_server.LlamaServer, trial: Trial, ours: Answer) -> Gap:
    """The server tells only the count of a prompt's tokens once it has media, and only the likeliest logits."""
    reply = server.ask(trial)
    token_ids = abs(reply.prompt_tokens - len(ours.ids))
    if trial.media is None:
        token_ids = max(token_ids, trials.differing(ours.ids, server.token_ids(trial)))
    differences = torch.tensor(list(reply.logprobs.values())) - ours.logits[list(reply.logprobs)]
    return trials.gap_of(trial, token_ids, differences, ours)
