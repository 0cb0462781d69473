"""Finds modalities, projectors, objectives and metrics by name. A checkpoint stores the name, and never any code."""

import runpy
from collections.abc import Collection, Iterable
from importlib import import_module, metadata
from typing import Generic, TypeVar

from multi_token.errors import MultiTokenError, suggestion

Entry = TypeVar("Entry")


class Registry(Generic[Entry]):
    """Holds what has registered itself on import, and finds the rest among the entry points of a group."""

    def __init__(self, kind: str, group: str, *, reserved: Collection[str] = ()) -> None:
        self.kind, self.group = kind, f"multi_token.{group}"
        self.entries: dict[str, Entry] = {}
        self.built_in = set(reserved)

    def add(self, name: str, entry: Entry, *, module: str) -> None:
        """A plugin may replace itself, as when a notebook's cell runs again, but nothing that is built in."""
        if name in self.built_in:
            raise MultiTokenError(f"{name} is a built-in {self.kind}. Choose another name.")
        if module.startswith("multi_token."):
            self.built_in.add(name)
        self.entries[name] = entry

    def names(self) -> list[str]:
        return sorted({*self.built_in, *self.entries, *metadata.entry_points(group=self.group).names})

    def __getitem__(self, name: str) -> Entry:
        if name in self.entries:
            return self.entries[name]
        if name in (installed := metadata.entry_points(group=self.group)).names:
            loaded = installed[name].load()
            if name not in self.entries and not isinstance(loaded, type):
                raise MultiTokenError(f"The entry point {name} of {self.group} registers no {self.kind} of that name.")
            return self.entries.get(name, loaded)
        known = [known for known in self.names() if ":" not in known]
        raise MultiTokenError(
            f"There is no {self.kind} {name!r}.{suggestion(name, known)} For one of your own, install its "
            f"package or pass --plugin FILE.py. These are known: {', '.join(known)}."
        )


def load_plugins(names: Iterable[str]) -> None:
    """Runs each file that ends in .py, and imports each module."""
    for name in names:
        try:
            if name.endswith(".py"):
                runpy.run_path(name)
            else:
                import_module(name)
        except (ImportError, FileNotFoundError) as error:
            raise MultiTokenError(f"The plugin {name} cannot be imported: {error}. Install what it needs.") from error
