"""The quickstart: make data, train, score, serve. A step that is already done is not done again."""

import json
import logging
import shlex
import socket
from pathlib import Path

from pydantic import Field

import multi_token
from multi_token.cli.spoken_digits import write_spoken_digits
from multi_token.errors import MultiTokenError
from multi_token.settings.base import CommandSettings
from multi_token.settings.recipes import shipped

logger = logging.getLogger(__name__)
_BASE, _ENCODER = "HuggingFaceTB/SmolLM2-135M-Instruct", "openai/whisper-tiny"


class QuickstartSettings(CommandSettings):
    output_dir: Path = Field(Path("runs/quickstart"), description="Where the model goes.")
    port: int = Field(7860, ge=0, le=65535, description="0 picks a free port.")
    no_serve: bool = Field(False, description="Stop after training.")


def run_quickstart(settings: QuickstartSettings) -> None:
    output = settings.output_dir
    if not settings.no_serve:
        _check_port(settings.port)
    data = write_spoken_digits(output / "data")
    if (output / "multi_token.json").is_file():
        logger.info("Using the model that is already in %s.", output)
    elif any(output.glob("checkpoint-*")):  # Only the recipe takes steps, and so leaves an unfinished run.
        multi_token.train(rows=data / "train.jsonl", config=shipped("configs") / "quickstart.yaml", output_dir=output)
    else:
        multi_token.train(
            rows=data / "train.jsonl", model_name_or_path=_BASE, encoder_name_or_path=_ENCODER, output_dir=output
        )

    answers = data / "predictions.jsonl"
    scores = multi_token.evaluate(
        output, data / "test.jsonl", max_new_tokens=8, predictions_path=answers, no_shuffled=True
    )
    print(f"Held-out accuracy: {scores['exact_match']:.0%} of {scores['rows']} synthetic clips.")
    for row in map(json.loads, answers.read_text(encoding="utf-8").splitlines()[:5]):
        print(f"  said {row['reference']!r}, answered {row['prediction']!r}", flush=True)
    if not settings.no_serve:
        example = json.loads((data / "test.jsonl").read_text().splitlines()[7])
        request = shlex.quote(json.dumps({**example, "messages": example["messages"][:1]}))
        multi_token.serve(
            output,
            port=settings.port,
            media_root=data,
            on_ready=lambda server: print(
                f"{server}\nOpen it and say a digit, or try:\n  curl {server.url}/generate -d {request}", flush=True
            ),
        )


def _check_port(port: int) -> None:
    """A port that is taken should not come to light after the training."""
    try:
        socket.create_server(("127.0.0.1", port)).close()
    except OSError as error:
        raise MultiTokenError(
            f"Cannot listen on 127.0.0.1:{port} ({error.strerror}). Choose another --port."
        ) from error
