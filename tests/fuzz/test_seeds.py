"""The fuzzer is run by hand, so this keeps its targets in step with the code that they call."""

import runpy
from pathlib import Path

import pytest

fuzz = runpy.run_path(str(Path(__file__).parents[2] / "fuzz" / "targets.py"))


@pytest.mark.parametrize("name", fuzz["TARGETS"])
def test_each_target_accepts_its_seeds(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    seeds = fuzz["seeds"](name)
    assert seeds
    for seed in seeds:
        fuzz["TARGETS"][name].read(seed)
