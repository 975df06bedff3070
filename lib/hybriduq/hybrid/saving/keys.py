"""The keys under which a file holds the fields of the library's dataclasses.

A key is part of the format and never changes. A field may be renamed: ``key="new_name"`` then
takes the place of ``"key"``. A field that is added needs a key, and a default for older files.
"""

from collections.abc import Mapping
from typing import Any, Generic, TypeVar

Part = TypeVar("Part")


class Keys(Generic[Part]):
    """Turns a dataclass into an entry of a record, and back.

    Parameters
    ----------
    kind
        The dataclass.
    *same
        The keys that are also the names of their fields.
    **renamed
        The other keys, each with the name of its field.
    """

    def __init__(self, kind: type[Part], /, *same: str, **renamed: str) -> None:
        self.kind = kind
        self.fields = {name: name for name in same} | renamed

    def write(self, part: Part) -> dict[str, Any]:
        """Return the fields' values by key."""
        return {key: getattr(part, field) for key, field in self.fields.items()}

    def read(self, entry: Mapping[str, Any]) -> Part:
        """Undo `write`. A field whose key an older file lacks keeps its default."""
        return self.kind(**{name: entry[key] for key, name in self.fields.items() if key in entry})
