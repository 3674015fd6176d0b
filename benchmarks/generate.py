"""How long `dsdebug generate` takes on a long launch script. Run: python benchmarks/generate.py"""

import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from dsdebug.configs.generate import generate

TARGET_MS = 300
RUNS = 9

# Ten lines, in the forms that pretraining scripts use most.
SECTION = """\
# Settings, part @
size_@=${SIZE_@:-128}
path_@="$root/data/part-@.jsonl"
steps_@=$(( size_@ * 4 / gpus + 1 ))
name_@=$(basename "${path_@%.*}")
if [ "$stage" -ge 2 ] && [[ $name_@ == part-* ]]; then
    options="$options --size-@ $size_@ \\
        --steps-@ $steps_@ --name-@ ${name_@//-/_}"
fi
mkdir -p "$root/out/$name_@"
"""
HEAD = '#!/bin/bash\nroot=$(cd "$(dirname "$0")" && pwd)\ngpus=${GPUS:-8}\nstage=3\noptions=""\n'
TAIL = """\
cat > ds.json <<EOF
{"zero_optimization": {"stage": $stage}}
EOF
cmd="deepspeed --num_gpus $gpus train.py $options --deepspeed_config ds.json"
eval $cmd 2>&1 | tee train.log
"""


def script(lines: int) -> str:
    return HEAD + "".join(SECTION.replace("@", str(number)) for number in range(lines // 10 - 1)) + TAIL


def timed(label: str, action: Callable[[], object]) -> None:
    times = []
    for _ in range(RUNS):
        start = time.perf_counter()
        action()
        times.append((time.perf_counter() - start) * 1000)
    print(f"{label:<44} median {statistics.median(times):6.0f} ms   best {min(times):6.0f} ms")


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        workspace = Path(folder)
        path = workspace / "train.sh"
        path.write_text(script(500))
        launch = generate(path, script(500), workspace).configs[1]
        assert len(launch.body["args"]) == 49 * 6 + 2, "the script was not evaluated in full"
        command = [sys.executable, "-m", "dsdebug", "generate", path.name]
        timed(
            f"the command, 500 lines (target {TARGET_MS} ms)",
            lambda: subprocess.run(command, cwd=workspace, capture_output=True, check=True),
        )
        for lines in (500, 2000):
            timed(f"in a running server, {lines} lines", lambda n=lines: generate(path, script(n), workspace))


if __name__ == "__main__":
    main()
