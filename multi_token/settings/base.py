"""What every class of settings shares: validation, and errors of one line."""

import os
from collections.abc import Mapping
from typing import Annotated, Literal, Self, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from multi_token.errors import InputError, quoted, suggestion


def as_list(value: object) -> object:
    return value if isinstance(value, list | tuple) else [value]


def _as_number(value: object) -> object:
    return int(value) if isinstance(value, str) and value.isdecimal() else value


def path_as_text(value: object) -> object:
    if isinstance(value, list):
        return [path_as_text(part) for part in value]
    return os.fspath(value) if isinstance(value, os.PathLike) else value


Device = Annotated[str, BeforeValidator(str)]  # Also from a torch.device.
Names = Annotated[list[str], BeforeValidator(as_list)]
Numbers = Annotated[list[Annotated[float, Field(gt=0)]], BeforeValidator(as_list)]
Bits = Annotated[Literal[32, 16, 8, 4], BeforeValidator(_as_number)]


class Settings(BaseModel):
    """Never changes, and refuses unknown fields. A field's description is its flag's help."""

    model_config = ConfigDict(extra="forbid", frozen=True, protected_namespaces=(), allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _accept_paths(cls, values: object) -> object:
        return {name: path_as_text(value) for name, value in values.items()} if isinstance(values, dict) else values

    @classmethod
    def parse(cls, values: Mapping[str, object], *, where: str = "", strict: bool = False) -> Self:
        try:
            return cls.model_validate(dict(values), strict=strict)
        except ValidationError as error:
            problem = error.errors()[0]
        field = ".".join(str(part) for part in problem["loc"])
        if problem["type"] == "extra_forbidden":
            message = f"{quoted(field)} is not supported.{suggestion(field, cls.model_fields)}"
        elif problem["type"] == "missing":
            message = f"{field} is required."
        elif not field:
            message = problem["msg"].removeprefix("Value error, ")
        else:
            message = f"{field}: {problem['msg'].removeprefix('Value error, ')}, not {quoted(problem['input'])}."
        raise InputError(f"{where}: {message}" if where else message)

    @classmethod
    def take(cls, values: dict[str, object]) -> Self:
        """Removes this class's fields from `values`, and validates them."""
        return cls.parse({name: values.pop(name) for name in cls.model_fields if name in values})


class CommandSettings(Settings):
    plugin: Names = Field(
        [], description="Files or modules that register modalities, projectors, objectives, metrics or rewards."
    )


First = TypeVar("First", bound=Settings)
Second = TypeVar("Second", bound=Settings)


def parse_all(values: Mapping[str, object], first: type[First], second: type[Second]) -> tuple[First, Second]:
    """Shares keyword arguments out between two classes, and refuses one that neither has."""
    known = [*first.model_fields, *second.model_fields]
    for name in values:
        if name not in known:
            raise InputError(f"{quoted(name)} is not supported.{suggestion(name, known)}")
    return first.take(dict(values)), second.take(dict(values))
