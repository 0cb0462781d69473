"""Writes docs/reference.md and the typed keywords of the public calls, both from the settings and the docstrings."""

import inspect
import subprocess
import sys
import types
import typing
from collections.abc import Iterator, Mapping
from pathlib import Path

from pydantic.fields import FieldInfo

import multi_token
from multi_token.cli.main import COMMANDS
from multi_token.cli.quickstart import QuickstartSettings
from multi_token.settings.base import Settings
from multi_token.settings.data import CheckSettings, EvaluateSettings, PredictFileSettings, PredictSettings
from multi_token.settings.loading import ExportSettings, LoadSettings, UploadSettings
from multi_token.settings.sampling import SamplingOptions
from multi_token.settings.serving import ServerSettings
from multi_token.settings.training import CreateSettings, ObjectiveFlags, TrainSettings

ROOT = Path(__file__).parents[1]
TRAINER_FLAGS: dict[str, object] = {  # Those of transformers' that are in common use.
    **dict.fromkeys(("max_steps", "seed", "gradient_accumulation_steps"), int),
    **dict.fromkeys(("per_device_train_batch_size", "per_device_eval_batch_size"), int),
    **dict.fromkeys(("learning_rate", "num_train_epochs", "weight_decay"), float),
    **dict.fromkeys(("warmup_steps", "eval_steps", "save_steps", "logging_steps"), float),
    **dict.fromkeys(("lr_scheduler_type", "optim", "metric_for_best_model", "report_to"), str),
    "bf16": bool,
    "resume_from_checkpoint": bool | Path,
}
# For each TypedDict: those that it extends, its settings, and the names that its call takes by themselves.
KEYWORDS: dict[str, tuple[list[str], list[type[Settings]], set[str]]] = {
    "SamplingKeywords": ([], [SamplingOptions], set()),
    "LoadKeywords": ([], [LoadSettings], {"model_lora_path"}),
    "CreateKeywords": (
        [],
        [CreateSettings],
        {"model_name_or_path", "model_lora_path", "pretrained_projectors_path", "modalities", "model_cls"},
    ),
    "TrainKeywords": ([], [TrainSettings, ObjectiveFlags], set()),
    "CheckKeywords": (["TrainKeywords"], [CheckSettings], set()),
    "AnswerKeywords": (["SamplingKeywords"], [PredictSettings], set()),
    "EvaluateKeywords": (["AnswerKeywords", "LoadKeywords"], [EvaluateSettings], set(PredictSettings.model_fields)),
    "PredictKeywords": (["AnswerKeywords", "LoadKeywords"], [PredictFileSettings], set(PredictSettings.model_fields)),
    "ServeKeywords": (["SamplingKeywords", "LoadKeywords"], [ServerSettings], set()),
    "ExportKeywords": ([], [ExportSettings], {"model_lora_path", "output_dir"}),
}
SHARED: dict[str, type[Settings]] = {"Loading flags": LoadSettings, "Sampling options": SamplingOptions}
FLAGS: dict[str, tuple[list[type[Settings]], str]] = {
    "quickstart": ([QuickstartSettings], ""),
    "train": ([TrainSettings, ObjectiveFlags], "It also takes the flags of transformers' `TrainingArguments`."),
    "check-data": ([CheckSettings], "It also takes the flags of `train`."),
    "evaluate": ([EvaluateSettings], "It also takes the loading flags and the sampling options."),
    "predict": ([PredictFileSettings], "It also takes the loading flags and the sampling options."),
    "serve": ([ServerSettings], "It also takes the loading flags and the sampling options."),
    "chat": ([], "It takes the loading flags and the sampling options."),
    "zoo": ([], ""),
    "export": ([ExportSettings], ""),
    "upload": ([UploadSettings], ""),
}
METHODS = ("chat", "stream", "predict", "prepare", "generate", "tokenizer", "modalities", "save_pretrained")


def type_text(kind: object, name: str) -> str:
    """What a caller may pass for a field, which is wider than what its validators make of it."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if name == "device":
        return "str | torch.device | None"
    if origin is typing.Annotated:
        return type_text(arguments[0], name)
    if origin in (typing.Union, types.UnionType):
        parts = dict.fromkeys(type_text(part, name) for part in arguments)
        return "object" if "object" in parts else " | ".join(parts)
    if origin is typing.Literal:
        return f"Literal{list(arguments)}"
    if origin in (list, tuple) and (inner := type_text(arguments[0], name)) != "object":
        return f"{inner} | Sequence[{inner}]"
    if kind is Path or (kind is str and name.endswith(("path", "dir", "config", "plugin", "template"))):
        return "Name"
    return "None" if kind is types.NoneType else kind.__name__ if kind in (bool, int, float, str) else "object"


def keywords() -> str:
    lines = [
        '"""The keywords of the public calls. scripts/generate_reference.py writes this file from `settings/`."""',
        "",
        "import os",
        "from collections.abc import Sequence",
        "from typing import Literal, TypedDict",
        "",
        "import torch",
        "",
        "Name = str | os.PathLike[str]  # A folder, a hub id or a zoo name.",
    ]
    for title, (bases, classes, left_out) in KEYWORDS.items():
        kinds: dict[str, object] = {
            name: field.annotation for group in classes for name, field in group.model_fields.items()
        }
        if TrainSettings in classes:
            kinds |= TRAINER_FLAGS
        lines.append(f"class {title}({', '.join(bases) or 'TypedDict'}, total=False):")
        lines += [f"    {name}: {type_text(kind, name)}" for name, kind in kinds.items() if name not in left_out]
    command = [sys.executable, "-m", "ruff", "format", "--stdin-filename", str(ROOT / "keywords.py")]
    return subprocess.run(command, input="\n".join(lines), capture_output=True, text=True, check=True).stdout


def flag_table(fields: Mapping[str, FieldInfo]) -> Iterator[str]:
    yield from ["| Flag | Default | Meaning |", "|---|---|---|"] if fields else ()
    for name, field in fields.items():
        default = "required" if field.is_required() else "" if field.default in (None, [], {}) else f"`{field.default}`"
        yield f"| `--{name}` | {default} | {field.description} |"
    yield ""


def reference() -> str:
    lines = ["# Reference", "", "`scripts/generate_reference.py` writes this page from the code.", "", "## Python", ""]
    lines += ["A call's keywords are its command's flags, without the dashes.", ""]
    members = {name: getattr(multi_token, name) for name in multi_token.__all__}
    members |= {f"Model.{name}": getattr(multi_token.Model, name) for name in METHODS}
    for name, member in members.items():
        summary, _, rest = inspect.cleandoc(member.__doc__).partition("\n\n")
        lines += [f"### `{name}`", "", summary, "", "```text", rest, "```", ""]
    lines += ["## Commands", ""]
    for name, command in COMMANDS.items():
        classes, remark = FLAGS[name]
        lines += [f"### `multi-token {name}`", "", f"{command.__doc__} {remark}".strip(), ""]
        lines += flag_table({key: field for group in classes for key, field in group.model_fields.items()})
    for title, group in SHARED.items():
        lines += [f"### {title}", "", *flag_table(group.model_fields)]
    return "\n".join(lines).replace("\n\n\n", "\n\n")


FILES = {ROOT / "multi_token/api/keywords.py": keywords, ROOT / "docs/reference.md": reference}

if __name__ == "__main__":
    for path, make in FILES.items():
        path.write_text(make())
