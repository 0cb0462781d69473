"""An export is written aside and checked there, and only then appears."""

import torch

from multi_token.checkpoints.describe import describe_checkpoint
from multi_token.checkpoints.folder import model_inputs
from multi_token.checkpoints.targets import check_export
from multi_token.errors import MultiTokenError
from multi_token.exporting import to_gguf, to_lm, to_transformers
from multi_token.exporting.report import Export
from multi_token.loading.resolve import resolve
from multi_token.outputs import claim_folder, refuse_inputs
from multi_token.settings.loading import ExportSettings

_WRITERS = {"lm": to_lm.write, "transformers": to_transformers.write, "gguf": to_gguf.write}


def export(settings: ExportSettings) -> Export:
    if settings.llama_server and settings.format != "gguf":
        raise MultiTokenError("--llama_server needs --format gguf.")
    with claim_folder(settings.output_dir) as output:
        if taken := [name for name in output.contents() if name not in output.recovered]:
            raise MultiTokenError(f"{output.path} is not empty: it holds {taken[0]}. Choose another --output_dir.")
        resolved = resolve(describe_checkpoint(settings), torch.device("cpu"))
        refuse_inputs([output.path / name for name in output.recovered], model_inputs(resolved.description))
        if settings.format != "lm":
            check_export(resolved, "llama.cpp" if settings.format == "gguf" else "transformers")
        with output.staging() as staging:
            write = _WRITERS[settings.format]
            report = write(resolved, settings.model_copy(update={"output_dir": output.path}), staging)
            output.publish(staging, replacing=output.recovered)
    return report
