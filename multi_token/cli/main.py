"""`multi-token COMMAND`. Each command parses its flags, which needs no torch, and makes one public call."""

import json
import logging
import os
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar, cast

import multi_token
from multi_token.cli.flags import Parser
from multi_token.cli.quickstart import QuickstartSettings, run_quickstart
from multi_token.cli.terminal_chat import run_chat
from multi_token.errors import MultiTokenError, TrainingInterrupted, suggestion
from multi_token.settings.base import CommandSettings, Settings
from multi_token.settings.data import CheckSettings, EvaluateSettings, PredictFileSettings
from multi_token.settings.loading import ExportSettings, LoadSettings, ServedSettings, UploadSettings
from multi_token.settings.sampling import SamplingOptions
from multi_token.settings.serving import ServerSettings
from multi_token.settings.training import ObjectiveFlags, TrainSettings

Result = TypeVar("Result")
_TRAINER_FLAGS = (
    "Every flag of transformers' TrainingArguments works too, such as --learning_rate, --max_steps, "
    "--num_train_epochs, --per_device_train_batch_size, --metric_for_best_model, --eval_steps, --bf16, --report_to, "
    "--fsdp and --deepspeed."
)


def _call(function: Callable[..., Result], flags: Mapping[str, object]) -> Result:
    """The checkpoint is the first argument of every function that takes one."""
    others = {name: value for name, value in flags.items() if name != "model_lora_path"}
    return function(flags.get("model_lora_path"), **others)


def _training_flags(
    command: str, description: str | None, arguments: list[str], *more: type[Settings]
) -> dict[str, object]:
    flags = Parser(
        command, description, *more, TrainSettings, ObjectiveFlags, epilog=_TRAINER_FLAGS
    ).read_with_foreign_flags(arguments)
    if python_only := sorted(flags.keys() & {"model", "rows", "eval_rows", "callbacks"}):
        raise MultiTokenError(f"There is no flag --{python_only[0]}. See `multi-token {command} --help`.")
    return flags


def quickstart(arguments: list[str]) -> None:
    """Teach a small model to hear spoken digits, then serve it."""
    flags = Parser("quickstart", quickstart.__doc__, QuickstartSettings).read(arguments)
    run_quickstart(QuickstartSettings.parse(flags))


def train(arguments: list[str]) -> None:
    """Train projectors, and LoRA or the whole model with them."""
    flags = _training_flags("train", train.__doc__, arguments)
    _call(multi_token.train, flags)


def check_data(arguments: list[str]) -> None:
    """Report a dataset's rows, items, lengths and bad rows, without loading the language model."""
    flags = _training_flags("check-data", f"{check_data.__doc__} Takes the flags of train.", arguments, CheckSettings)
    reports = _call(multi_token.check_data, flags)
    print("\n".join(report.describe() for report in reports))
    if bad := sum(len(report.problems) for report in reports):
        raise MultiTokenError(f"{bad} bad row(s), listed above.")
    if empty := [report.name for report in reports if not report.rows]:
        raise MultiTokenError(f"{empty[0]} has no rows.")


def evaluate(arguments: list[str]) -> None:
    """Score a model's generated answers on a dataset, also with the media shuffled."""
    flags = Parser("evaluate", evaluate.__doc__, LoadSettings, EvaluateSettings, SamplingOptions).read(arguments)
    scores = json.dumps(_call(multi_token.evaluate, flags), indent=2)
    print(re.sub(r"\[\n[\d\s.,e+-]*\]", lambda numbers: json.dumps(json.loads(numbers[0])), scores))  # A row a line.


def predict(arguments: list[str]) -> None:
    """Answer every row of a dataset, or every media file in a folder, into a CSV or JSONL file."""
    flags = Parser("predict", predict.__doc__, LoadSettings, PredictFileSettings, SamplingOptions).read(arguments)
    written = _call(multi_token.predict, flags)
    failures = f" {written.errors} could not be answered: see the column error." if written.errors else ""
    print(f"{written.path} has {written.rows} rows.{failures}")


def serve(arguments: list[str]) -> None:
    """Serve a model: a web page, /generate and OpenAI's protocol."""
    flags = Parser("serve", serve.__doc__, ServedSettings, ServerSettings, SamplingOptions).read(arguments)
    _call(multi_token.serve, {**flags, "on_ready": lambda server: print(server, flush=True)})


def chat(arguments: list[str]) -> None:
    """Ask one question about some files, or hold a conversation in the terminal."""
    parser = Parser("chat", chat.__doc__, LoadSettings, SamplingOptions)
    parser.usage = "%(prog)s [FLAGS] [PROMPT [FILE ...]]"
    parser.add_argument("words", nargs="*", default=[], metavar="PROMPT FILE", help="One file for each placeholder.")
    flags = parser.read(arguments)
    words = cast(list[str], flags.pop("words"))
    options = {name: flags.pop(name) for name in SamplingOptions.model_fields if name in flags}
    run_chat(_call(multi_token.load, flags), options, words)


def zoo(arguments: list[str]) -> None:
    """List the known checkpoints."""
    Parser("zoo", zoo.__doc__, CommandSettings).read(arguments)
    entries = multi_token.zoo()
    rows = [("NAME", "BASE", "MODALITIES", "PLACEHOLDER", "RUN BY US", "MEASURED SCORE")]
    rows += [(e.name, e.base, e.modalities, e.placeholder, "yes" if e.run else "no", e.score) for e in entries]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    table = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    print("\n".join([*table, "", *(f"{entry.name}: {entry.note}" for entry in entries if entry.note)]))


def export(arguments: list[str]) -> None:
    """Write a model for transformers or llama.cpp, or its merged language model, and check the result."""
    flags = Parser("export", export.__doc__, ExportSettings).read(arguments)
    print(_call(multi_token.export, flags))


def upload(arguments: list[str]) -> None:
    """Publish a checkpoint on the model hub."""
    settings = UploadSettings.parse(Parser("upload", upload.__doc__, UploadSettings).read(arguments))
    names = multi_token.upload(settings.model_folder, settings.repo, public=settings.public, private=settings.private)
    print(f"Uploaded to {settings.repo}: {', '.join(names)}")


COMMANDS: dict[str, Callable[[list[str]], None]] = {
    command.__name__.replace("_", "-"): command
    for command in (quickstart, train, check_data, evaluate, predict, serve, chat, zoo, export, upload)
}


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return ("" if record.levelno <= logging.INFO else f"{record.levelname.lower()}: ") + super().format(record)


def _show_logs() -> None:
    logger = logging.getLogger("multi_token")
    if not logger.handlers:
        handler = logging.StreamHandler()
        handler.setFormatter(_Formatter())
        logger.addHandler(handler)
        logger.setLevel(logging.INFO if os.environ.get("RANK", "0") == "0" else logging.ERROR)
    # peft imports bitsandbytes, which on some CPUs warns of an optional kernel even when nothing is quantised.
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
    logging.getLogger("waitress.queue").setLevel(logging.ERROR)  # Waiting requests are no fault.
    if not sys.stderr.isatty():  # In a log, the libraries' bars for loading and saving are only noise.
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
        os.environ.setdefault("HF_DATASETS_DISABLE_PROGRESS_BARS", "1")


def main(arguments: Sequence[str] | None = None) -> int:
    name, *rest = (sys.argv[1:] if arguments is None else arguments) or ["--help"]
    if name in ("-h", "--help"):
        listing = "\n".join(f"  {name:<12}{command.__doc__}" for name, command in COMMANDS.items())
        print(f"usage: multi-token COMMAND [FLAGS]\n\n{listing}\n\nEach command has its own --help.")
        return 0
    _show_logs()
    try:
        command = COMMANDS.get(name.replace("_", "-"))
        if command is None:
            raise MultiTokenError(f"There is no command {name}.{suggestion(name, COMMANDS)} See `multi-token --help`.")
        command(rest)
    except (MultiTokenError, TrainingInterrupted, OSError) as error:
        # A loader worker's error arrives with its traceback in the message.
        print(f"error: {str(error).strip().splitlines()[-1]}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
