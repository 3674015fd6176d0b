"""Containers whose own repr would print their tensors in full: dataclasses, model outputs and their kin."""

import dataclasses
import itertools
from collections import UserDict, deque
from collections.abc import Callable, Iterable
from types import SimpleNamespace
from typing import Any

from dsdebug.rank.deepspeed_api.state import is_gathering_table
from dsdebug.rank.torch_api.tensors import is_tensor_type

_MOST_SHOWN = 30
_SEARCH_DEPTH = 3
# The debugger walks into these by itself.
_PLAIN = (dict, list, tuple, set, frozenset, deque)

Fields = Iterable[tuple[str, Any]]  # Each value, and what is written before it.


def text(value: Any, show: Callable[[Any], str] | None) -> str | None:
    """None if its own repr will do. `show` is None where it is nested too deeply to spell out."""
    kind = type(value)
    if kind in _PLAIN or (fields := fields_of(value)) is None:
        return None
    if not is_gathering_table(kind) and not _holds_tensor(value, _SEARCH_DEPTH):
        return None
    if show is None:
        return f"{kind.__name__}(...)"
    listed = list(itertools.islice(fields, _MOST_SHOWN + 1))
    words = [label + show(item) for label, item in listed[:_MOST_SHOWN]] + ["..."] * (
        len(listed) > _MOST_SHOWN
    )
    return f"{kind.__name__}({', '.join(words)})"


def fields_of(value: Any) -> Fields | None:
    kind = type(value)
    if issubclass(kind, dict):  # First, since a model output leaves the fields that are None out of it.
        return _keyed(value)
    if issubclass(kind, UserDict):
        return _keyed(vars(value).get("data", {}))
    if issubclass(kind, SimpleNamespace):
        return _keyed(vars(value))
    if issubclass(kind, tuple | list):
        names = getattr(kind, "_fields", None) or getattr(kind, "__match_args__", ())
        labels = itertools.chain((f"{name}=" for name in names), itertools.repeat(""))
        return zip(labels, (tuple if issubclass(kind, tuple) else list).__iter__(value), strict=False)
    if dataclasses.is_dataclass(kind):
        shown = (field.name for field in dataclasses.fields(kind) if field.repr)
        return ((f"{name}=", getattr(value, name, None)) for name in shown)
    return None


def _keyed(mapping: dict[Any, Any]) -> Fields:
    return ((_label(key), item) for key, item in dict.items(mapping))


def _label(key: object) -> str:
    if is_tensor_type(type(key)):  # As in an optimizer's state.
        return f"<{type(key).__name__}>: "
    return f"{key}=" if isinstance(key, str) else f"{key!r}: "


def _holds_tensor(value: Any, depth: int) -> bool:
    if is_tensor_type(type(value)):
        return True
    fields = fields_of(value) if depth else None
    return any(_holds_tensor(item, depth - 1) for _, item in itertools.islice(fields or (), _MOST_SHOWN))
