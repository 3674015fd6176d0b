"""Every rank sees what it would see under the real `deepspeed` command."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from dsdebug.launch.flags import parse_launcher_args
from dsdebug.launch.plan import plan_launch

pytestmark = pytest.mark.deepspeed

BIN = Path(sys.executable).parent
WITNESS = """\
import json, os, signal, sitecustomize, sys, threading, token

main = sys.modules["__main__"]
seen = {
    "argv": sys.argv,
    "interpreter_argv": sys.orig_argv,
    "path": sys.path,
    "threads": [thread.name for thread in threading.enumerate()],
    "sitecustomize": sitecustomize.__file__,
    "token": token.__file__,
    "signals": [str(signal.getsignal(number)) for number in (1, 2, 3, 10, 13, 15, 22)],
    "blocked": list(signal.pthread_sigmask(signal.SIG_BLOCK, [])),
    "cwd": os.getcwd(),
    "main": [__name__, main.__file__, main.__package__, main.__spec__ and main.__spec__.name],
    "cores": sorted(os.sched_getaffinity(0)),
    "env": dict(os.environ),
}
with open(f"seen/{os.environ['RANK']}.json", "w") as file:
    json.dump(seen, file)
"""
PORT = "--master_port=29611"  # no rank here opens it


def run_stock(words, environ):
    subprocess.run([sys.executable, BIN / "deepspeed", *words], env=environ, check=True)


def run_ours(words, environ):
    subprocess.run([sys.executable, BIN / "dsdebug", *words], env=environ, check=True)


def seen_by_ranks(run, words, environ):
    Path("seen").mkdir()
    run(words, environ)
    seen = {int(path.stem): json.loads(path.read_text()) for path in Path("seen").iterdir()}
    shutil.rmtree("seen")
    return seen


@pytest.mark.parametrize(
    ("words", "variables", "ranks"),
    [
        pytest.param(
            ["--num_g", "2", "--master_addr", "127.0.0.9", "pkg/train.py", "--", "a b", "", "$(x)", "-q"],
            {"CUDA_VISIBLE_DEVICES": "5", "RANK": "9", "MASTER_PORT": "1"},
            [0, 1],
            id="script",
        ),
        pytest.param(
            ["--module", "--no_local_rank", "pkg.train", "--lr=1"],
            {"CUDA_VISIBLE_DEVICES": "2,0", "LOCAL_SIZE": "3", "PYTORCH_NVML_BASED_CUDA_CHECK": "0"},
            [0, 1],
            id="module",
        ),
        pytest.param(
            ["--no_python", "--bind_cores_to_rank", "-e", "localhost:0", "pkg/train.py"],
            {"LOCAL_SIZE": "2"},
            [0],
            id="program-on-bound-cores",
            marks=pytest.mark.skipif(not shutil.which("numactl"), reason="needs: apt-get install numactl"),
        ),
        pytest.param(
            [
                "-Hhosts",
                "--no_ssh",
                "--node_rank=1",
                "--master_addr=127.0.0.9",
                "-i",
                "a:1@b",
                "pkg/train.py",
            ],
            {},
            [1, 2, 3],
            id="one-host-of-two",
        ),
    ],
)
def test_ranks_cannot_tell_the_launchers_apart(tmp_path, monkeypatch, words, variables, ranks):
    monkeypatch.chdir(tmp_path)
    Path("hosts").write_text("a slots=2\nb slots=3\n")
    Path("pkg").mkdir()
    Path("pkg/train.py").write_text(f"#!{sys.executable}\n{WITNESS}")
    Path("pkg/train.py").chmod(0o755)
    Path("pkg/token.py").touch()
    Path("site").mkdir()
    Path("site/sitecustomize.py").touch()
    environ = {name: os.environ[name] for name in ("PATH", "DSDEBUG_RUNTIME_DIR", "DSDEBUG_TEST_MARK")}
    environ.update(HOME=str(tmp_path), LANG="C.UTF-8", PYTHONPATH="site", **variables)

    stock = seen_by_ranks(run_stock, [PORT, *words], environ)
    assert sorted(stock) == ranks
    assert seen_by_ranks(run_ours, [PORT, *words], environ) == stock


def test_a_handoff_starts_deepspeeds_runner(tmp_path):
    (tmp_path / "hosts").write_text("a slots=1\nb slots=1\n")
    request = parse_launcher_args(["-H", str(tmp_path / "hosts"), "train.py"])
    runner = plan_launch(request, os.environ, sys.executable).handoff.argv[:-3]
    result = subprocess.run([*runner, "--help"], capture_output=True, text=True, check=True)
    assert "DeepSpeed runner" in result.stdout
    assert "RuntimeWarning" not in result.stderr
