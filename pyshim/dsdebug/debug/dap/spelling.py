"""Paths as the editor spells them. Python resolves symlinks, and an editor takes that for another file."""

import os
from collections.abc import Collection
from pathlib import PurePath


def as_opened(path: str, files: Collection[str], folder: str | None) -> str:
    """`files` have breakpoints, and `folder` is the one that the editor has open."""
    if path in files or not os.path.isabs(path):
        return path
    real = os.path.realpath(path)
    if known := next((file for file in files if os.path.realpath(file) == real), None):
        return known
    if not folder or not os.path.isabs(folder) or PurePath(path).is_relative_to(folder):
        return path
    root = os.path.realpath(folder)
    return os.path.join(folder, os.path.relpath(real, root)) if PurePath(real).is_relative_to(root) else path
