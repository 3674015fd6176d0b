"""Each stack that has been built runs the example with the stock launcher."""

import re
import subprocess
from pathlib import Path

import pytest

from dsdebug.launch.ports import claim_port
from support.stacks import REPOSITORY, STACKS

pytestmark = pytest.mark.deepspeed


@pytest.mark.parametrize("stack", [s for s in STACKS.values() if s.trains_zero], ids=lambda stack: stack.name)
def test_stock_deepspeed_trains_the_example(stack):
    if not stack.is_built:
        pytest.skip(f"needs: python scripts/stacks.py {stack.name}")
    port, claim = claim_port(0)
    with claim:
        launch = ["deepspeed", "--num_gpus", "2", "--master_port", str(port), "train.py"]
        result = subprocess.run(
            launch, cwd=REPOSITORY / "examples", env=stack.environ(), capture_output=True, text=True
        )
        for buffer in Path("/dev/shm").glob(f"deepspeed_allreduce_buffer_*_{port}_*"):
            buffer.unlink()  # the stock launcher leaves them
    assert result.returncode == 0, result.stdout + result.stderr
    losses = dict(re.findall(r"^rank (\d) final loss (\S+)$", result.stdout, re.MULTILINE))
    first = re.search(r"^step 0 loss (\S+)$", result.stdout, re.MULTILINE)[1]
    assert sorted(losses) == ["0", "1"]
    assert float(losses["0"]) < float(first) / 2
