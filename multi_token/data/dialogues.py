"""The turns of a row, and pairs of a chosen and a rejected answer, as other frameworks write them."""

import json
from collections.abc import Mapping
from pathlib import PurePath

from multi_token.errors import InputError, quoted
from multi_token.inputs.conversation import Turn
from multi_token.inputs.messages import ROLES, is_blank, parse_conversation
from multi_token.media.excerpt import TIME_KEYS
from multi_token.media.tables import column_key
from multi_token.settings.text import parse_json

Cells = dict[str, object]
CONVERSATIONS = ("messages", "conversations", "conversation", "texts")  # The columns that may hold one.
_PAIRS = (("input", "output"), ("human", "assistant"), ("user", "assistant"))  # One object for an exchange.
_CALL_ROLES = ("function_call", "tool_call")
_LEARN_MARKS = (
    "weight",
    "loss",
    "train",
    "training",
    "trainable",
    "loss_mask",
    "step_loss_mask",
    "loss_scale",
    "loss_weight",
)
_UNSUPPORTED = ("train_detail", "mask", "chosen", "rejected", "images", "image", "audio", "video")
_TRUTH = {"1": True, "1.0": True, "true": True, "0": False, "0.0": False, "false": False}
REJECTED = ("rejected", "rejected_response", "rejected_messages")


def cells_of(record: Mapping[object, object]) -> Cells:
    """Keys in one letter case, and no blank cells."""
    cells: Cells = {}
    for name, value in record.items():
        if not is_blank(value) and not (isinstance(value, list) and not value):
            if (key := column_key(str(name))) in cells:
                raise InputError(f"It has {key} twice, in different spellings.")
            cells[key] = value
    return cells


def as_text(value: object) -> object:
    if isinstance(value, bool):
        return str(value).lower()
    return str(value) if isinstance(value, int | float | PurePath) else value


def as_list(cell: object, column: str) -> list[object]:
    """A table's cell may hold it as JSON."""
    try:
        value = parse_json(cell) if isinstance(cell, str) else cell
    except InputError as error:
        raise InputError(f"{column}: {error}.") from error
    if not isinstance(value, list | tuple):
        raise InputError(f"{column} must be a list, not {quoted(value)}.")
    return list(value)


def read_history(cell: object) -> list[Cells]:
    """Alpaca's earlier exchanges."""
    messages: list[Cells] = []
    for pair in as_list(cell, "history"):
        if not isinstance(pair, list | tuple) or len(pair) != 2:
            raise InputError("history must be a list of [question, answer] pairs.")
        messages += [{"role": "user", "content": as_text(pair[0])}, {"role": "assistant", "content": as_text(pair[1])}]
    return messages


def read_turns(cell: object, column: str) -> list[Cells]:
    """A key that is not known here stays in its message, to be read or reported as unused."""
    messages: list[Cells] = []
    typed_before = False
    for index, given in enumerate(as_list(cell, column)):
        if not isinstance(given, Mapping):
            raise InputError(f"{column} must be a list of objects, each with a role and a content.")
        turn, where = cells_of(given), f"{column}[{index}]"
        if not turn.keys() & {"role", "from"}:
            messages += _exchange(turn, {column_key(str(key)) for key in given}, where)
            continue
        if not {"content", "value", "tool_calls", "function_call"} & {column_key(str(key)) for key in given}:
            raise InputError(f"{where} has no content or value, only: {', '.join(turn)}.")
        is_typed = turn.get("type") in ("text", "audio", "image", "video")
        is_call = _role(turn) in _CALL_ROLES
        message = _message(turn, where, is_typed=is_typed)
        previous = messages[-1] if messages else {}
        same_role = ROLES.get(_role(previous)) == ROLES.get(_role(message))
        continues = same_role and message.keys() <= {"role", "content", "tool_calls"}
        if continues and is_typed and typed_before:  # NeMo gives each part a turn of its own.
            previous["content"] = [*as_list(previous["content"], where), *as_list(message["content"], where)]
        elif continues and is_call:  # ms-swift does so for each call.
            previous["tool_calls"] = [
                *as_list(previous.get("tool_calls", []), where),
                *as_list(message["tool_calls"], where),
            ]
        else:
            messages.append(message)
        typed_before = is_typed
    return messages


def _role(turn: Cells) -> str:
    return str(turn.get("role", turn.get("from"))).strip().lower()


def _exchange(turn: Cells, keys: set[str], where: str) -> list[Cells]:
    for question, answer in _PAIRS:
        if {question, answer} <= keys:
            system: list[Cells] = [{"role": "system", "content": turn.pop("system")}] if "system" in turn else []
            asked: Cells = {"role": "user", "content": as_text(turn.pop(question, ""))}
            answered = {"role": "assistant", "content": turn.pop(answer, "")}
            return [*system, asked, _message({**turn, **answered}, where, is_typed=False)]
    raise InputError(f"{where} has no role or from, only: {', '.join(turn)}.")


def _message(turn: Cells, where: str, *, is_typed: bool) -> Cells:
    rest = dict(turn)
    role = rest.pop("role" if "role" in rest else "from")
    content = rest.pop("content" if "content" in rest else "value", "")
    if twice := sorted(rest.keys() & {"from", "value"}):
        raise InputError(f"{where} has {twice[0]} beside role or content. Keep one.")
    if refused := [key for key in _UNSUPPORTED if rest.get(key) not in (None, False)]:
        raise InputError(f"{where}: {refused[0]} is not supported on a turn.")
    message: Cells = {"role": role, "content": as_text(content)}
    if is_typed:
        kind = rest.pop("type")
        times = {key: rest.pop(key) for key in TIME_KEYS if key in rest and kind != "text"}
        message["content"] = [{"type": kind, kind: as_text(content), **({} if times.keys() == {"duration"} else times)}]
    elif _role(turn) in _CALL_ROLES:
        is_list = isinstance(content, list) or str(content).lstrip().startswith("[")
        message = {"role": "assistant", "content": "", "tool_calls": as_list(content, where) if is_list else [content]}
    elif ROLES.get(_role(turn)) == "tool" and isinstance(content, dict):
        message["content"] = json.dumps(content, ensure_ascii=False, default=str)
    if "function_call" in rest and "tool_calls" not in rest:
        message["tool_calls"] = [rest.pop("function_call")]
    return {**_learning(rest, ROLES.get(_role(message)), where), **rest, **message}


def _learning(rest: Cells, role: str | None, where: str) -> Cells:
    """Takes the marks out of `rest` that say whether a turn is learned, and gives our own."""
    verdicts = {}
    for key in (key for key in (*_LEARN_MARKS, "masked") if key in rest):
        if (verdict := _TRUTH.get(str(rest[key]).strip().lower())) is None:
            raise InputError(f"{where}: {key} must be 0 or 1, or true or false, not {quoted(rest[key])}.")
        verdicts[key] = verdict != (key == "masked")
    if role != "assistant":  # They are never learned, so the marks stay, and are reported as unused.
        return {}
    if len(set(verdicts.values())) > 1:
        raise InputError(f"{where}: {' and '.join(verdicts)} disagree.")
    for key in verdicts:
        del rest[key]
    return {} if all(verdicts.values()) else {"weight": 0}


def split_pair(record: Mapping[object, object], ignored: set[str]) -> tuple[Cells, Turn[str]] | None:
    """An ordinary row that ends in the chosen answer, and the rejected one. None if the row is no pair."""
    cells = {key: value for key, value in cells_of(record).items() if key not in ignored}
    names = [name for name in REJECTED if name in cells]
    if not names:
        return None
    if len(names) > 1:
        raise InputError(f"It has both {names[0]} and {names[1]}. Keep one.")
    *earlier, rejected = _turns(cells.pop(names[0]), names[0])
    if "chosen" in cells:
        _take_chosen(cells)
    shared = [turn for key in CONVERSATIONS if key in cells for turn in read_turns(cells[key], key)][:-1]
    if earlier and _said(earlier) != _said(shared):
        raise InputError(f"{names[0]} differs from the chosen conversation before its last answer. Only that may.")
    (answer,) = parse_conversation({"messages": [rejected]}, {})
    return cells, answer.with_parts([answer.text])


def _take_chosen(cells: Cells) -> None:
    chosen = _turns(cells.pop("chosen"), "chosen")
    starts = [key for key in CONVERSATIONS if key in cells]
    starts += ["prompt"] if isinstance(cells.get("prompt"), list) else []
    if not _is_answer(chosen[0]):  # It is a whole conversation, which the other columns only repeat.
        for key in (*starts, "prompt"):
            cells.pop(key, None)
        cells["messages"] = chosen
    elif starts:
        asked = read_turns(cells.pop(starts[0]), starts[0])
        if asked and _is_answer(asked[-1]):
            raise InputError(f"It has chosen, though {starts[0]} already ends in an answer. Keep one.")
        cells["messages"] = asked + chosen
    elif len(chosen) == 1 and chosen[0].keys() == {"role", "content"}:
        cells["completion"] = chosen[0]["content"]
    else:
        raise InputError("chosen has more than a text, so prompt must be a list of messages too.")


def _turns(cell: object, column: str) -> list[Cells]:
    if isinstance(text := as_text(cell), str):
        return [{"role": "assistant", "content": text}]
    turns = read_turns([cell] if isinstance(cell, Mapping) else cell, column)
    if not turns or not _is_answer(turns[-1]):
        raise InputError(f"{column} must end in the assistant's answer.")
    return turns


def _is_answer(turn: Cells) -> bool:
    return ROLES.get(str(turn["role"]).strip().lower()) == "assistant"


def _said(turns: list[Cells]) -> list[tuple[bool, object]]:
    return [(_is_answer(turn), turn["content"]) for turn in turns]
