"""The "Debug" CodeLens over each launch of a shell script."""

from pathlib import Path

from lsprotocol import types

from dsdebug.configs.generate import generate
from dsdebug.errors import UserError
from dsdebug.lsp.launches import launch_lines


def debug_lenses(path: Path, text: str, workspace: Path) -> list[types.CodeLens]:
    try:
        lines = launch_lines(generate(path, text, workspace))
    except UserError:
        return []  # It is half typed, most likely.
    return [
        types.CodeLens(
            types.Range(types.Position(line, 0), types.Position(line, 0)),
            types.Command(
                title="Debug", command="dsdebug.debugLaunch", arguments=[{"path": str(path), "line": line}]
            ),
        )
        for line in lines
    ]
