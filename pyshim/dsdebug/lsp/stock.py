"""launch.json entries that run a launcher under stock debugpy."""

from collections.abc import Iterator
from pathlib import Path

from dsdebug.configs.dsconfig.issue import Rewrite
from dsdebug.configs.dsconfig.reading import Remark
from dsdebug.configs.json_edits import Edit
from dsdebug.configs.launch_json import stock_entries
from dsdebug.configs.migration import entries_of
from dsdebug.lsp.source import Source

_SUMMARY = (
    "This entry runs the launcher itself under debugpy, which can hang at start-up "
    '(the log ends at "Setting ds_accelerator") and opens a session for every helper process.'
)


def is_launch_json(path: Path) -> bool:
    return path.name == "launch.json" or path.suffix == ".code-workspace"


def stock_remarks(source: Source) -> Iterator[Remark]:
    root = source.document.root
    entries = {entry.start: entry for entry in entries_of(root)} if root else {}
    for found in stock_entries(source.text):
        entry = entries[found.start]
        launcher = entry.get("program") or entry.get("module") or entry
        fix = Rewrite(
            "Convert it to a DeepSpeed debug config", (Edit(found.start, found.end, found.replacement),)
        )
        yield Remark("stock-launch", "warning", _SUMMARY, launcher.start, launcher.end, found.notes, (fix,))
