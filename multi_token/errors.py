"""Errors that a user can cure, and helpers to word them."""

import difflib
import importlib.util
from collections.abc import Iterable


class MultiTokenError(Exception):
    """A problem with what the user supplied. The message is one line with the cause and the cure.

    Example:
        try:
            model.chat("<image>", images=["missing.jpg"])
        except multi_token.MultiTokenError as error:
            print(error)
    """


class InputError(MultiTokenError):
    """One row, request or media item is at fault. Others can go on."""


class TooLargeError(InputError):
    """An input is past a stated limit."""


class ContextLengthError(InputError):
    """A prompt does not fit in the model's context."""


class AccessError(InputError):
    """An item names a file or address that may not be read."""


class MissingFileError(InputError):
    def __init__(self, message: str, name: str = "") -> None:
        super().__init__(message)
        self.name = name  # As the row gave it.


class BackendError(MultiTokenError):
    """The program that runs the language model for us failed."""


class BackendTimeoutError(BackendError):
    """That program stayed silent for too long."""


class OutOfMemoryError(MultiTokenError):
    """No input is at fault, and it may work when less else is running."""


class TrainingInterrupted(KeyboardInterrupt):
    """Ctrl-C or SIGTERM stopped `train` at the end of a step. The model holds what it had learned by then.

    Example:
        try:
            multi_token.train(model, rows, output_dir="runs/a")
        except multi_token.TrainingInterrupted as stop:
            print(stop)
    """


def summary(error: BaseException) -> str:
    """A library's error as one short line."""
    text = " ".join(str(error).split()) or type(error).__name__
    return text if len(text) <= 300 else text[:297] + "..."


def is_out_of_memory(error: BaseException) -> bool:
    """torch says so in other words for each kind of device."""
    said = isinstance(error, RuntimeError) and any(
        words in str(error) for words in ("out of memory", "can't allocate memory")
    )
    return said or isinstance(error, MemoryError | OutOfMemoryError)


def quoted(value: object) -> str:
    """A user's value, short enough for a message."""
    text = repr(value)
    return text if len(text) <= 200 else f"{text[:100]}...{text[-80:]}"


def suggestion(word: str, known: Iterable[str]) -> str:
    nearest = difflib.get_close_matches(word[:100], list(known), n=1)
    return f" Did you mean {nearest[0]}?" if nearest else ""


def require_package(module: str, *, needed_for: str, install: str) -> None:
    if importlib.util.find_spec(module) is None:
        raise MultiTokenError(f"{needed_for} needs the {module} package. Install it with: pip install {install}")
