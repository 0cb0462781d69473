"""Shows a call's typed keywords to `help` and to a notebook's completion, which read only its signature."""

import inspect
from collections.abc import Callable
from typing import TypeVar, get_args

Function = TypeVar("Function", bound=Callable[..., object])


def lists_keywords(function: Function) -> Function:
    """For a function whose last parameter is `**keywords: Unpack[SomeTypedDict]`."""
    signature = inspect.signature(function)
    *named, rest = signature.parameters.values()
    (keywords,) = get_args(rest.annotation)
    listed = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=..., annotation=kind)
        for name, kind in keywords.__annotations__.items()
    ]
    vars(function)["__signature__"] = signature.replace(parameters=[*named, *listed, rest])
    return function
