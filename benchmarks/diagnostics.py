"""Time from an edit of a DeepSpeed config to its diagnostics, through a real client. Target: 100 ms."""

import json
import statistics
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from dsdebug.configs.dsconfig.schema import snapshot
from support.dsconfigs import CLEAN, config_text
from support.lsp import Editor

EDITS = 50


def every_default(block):
    return {
        key: every_default(option) if option.keys else option.default
        for key, option in block.keys.items()
        if option.is_current and (option.keys or option.default is not None)
    }


def milliseconds(editor, text):
    file = editor.open(text)
    for edit in range(EDITS):
        start = time.perf_counter()
        file.change(text + " " * edit)
        editor.wait_for(
            lambda: any((news.uri, news.version) == (file.id.uri, file.version) for news in editor.published)
        )
        yield (time.perf_counter() - start) * 1000


def main():
    texts = {
        "small, with a typo": CLEAN.replace("reduce_bucket", "reduce_buket"),
        "small, half typed": CLEAN.replace('"stage": 3,', '"sta'),
        "every key": config_text(**every_default(snapshot().root)),
        "10 unknown keys": json.dumps(
            json.loads(CLEAN) | {f"my_setting_{n}": n for n in range(10)}, indent=2
        ),
    }
    with tempfile.TemporaryDirectory() as workspace, Editor(Path(workspace)) as editor:
        for name, text in texts.items():
            times = list(milliseconds(editor, text))
            lines = text.count("\n") + 1
            print(
                f"{name} ({lines} lines): median {statistics.median(times):.1f} ms, worst {max(times):.1f} ms"
            )


if __name__ == "__main__":
    main()
