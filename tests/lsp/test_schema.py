import contextlib
import os
import time

import psutil

from support.dsconfigs import config_text, install_small_deepspeed
from support.lsp import DEADLINE, Editor

CONFIG = config_text(warp_drive=True)


def with_path(*folders):
    return {"PYTHONPATH": os.pathsep.join([*map(str, folders), os.environ.get("PYTHONPATH", "")])}


def gated_deepspeed(folder):
    """Its import writes its pid to the pipe `started`, and then waits on the pipe `gate`."""
    started, gate = folder / "started", folder / "gate"
    os.mkfifo(started)
    os.mkfifo(gate)
    report = f"import os, pathlib; pathlib.Path({str(started)!r}).write_text(str(os.getpid()))"
    install_small_deepspeed(folder, f"{report}; open({str(gate)!r}).read()")
    return started, gate


def test_the_snapshot_serves_until_the_installed_deepspeed_answers(tmp_path, tmp_path_factory):
    site = tmp_path_factory.mktemp("site")
    started, gate = gated_deepspeed(site)
    with Editor(tmp_path, environment=with_path(site)) as editor:
        file = editor.open(CONFIG)
        assert [found.code for found in file.diagnostics()] == ["config-unknown-key"]
        started.read_text()
        gate.write_text("go")
        editor.wait_for(lambda: editor.log)
        assert file.diagnostics() == []


def test_a_hanging_probe_ends_with_the_server(tmp_path, tmp_path_factory):
    site = tmp_path_factory.mktemp("site")
    started, _ = gated_deepspeed(site)
    with Editor(tmp_path, environment=with_path(site)) as editor:
        editor.open(CONFIG).diagnostics()
        probe = psutil.Process(int(started.read_text()))
    with contextlib.suppress(psutil.NoSuchProcess):
        deadline = time.monotonic() + DEADLINE
        while probe.status() != psutil.STATUS_ZOMBIE:
            assert time.monotonic() < deadline
            time.sleep(0.01)


def test_the_probe_imports_nothing_from_the_workspace(tmp_path, tmp_path_factory):
    site, ran = install_small_deepspeed(tmp_path_factory.mktemp("site")), tmp_path / "ran"
    for folder in (tmp_path, tmp_path / "src"):
        (folder / "deepspeed").mkdir(parents=True)
        (folder / "deepspeed" / "__init__.py").write_text(f"open({str(ran)!r}, 'w')")
    with Editor(tmp_path, environment=with_path(".", tmp_path / "src", site)) as editor:
        editor.open(CONFIG)
        [line] = editor.wait_for(lambda: editor.log)
    assert line.message == "Checking configs as for DeepSpeed 9.9."
    assert not ran.exists()
