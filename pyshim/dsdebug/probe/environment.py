"""Asks one question of the interpreter that runs it: `python environment.py QUESTION SECONDS`.

Started by path, as that interpreter may be old or lack dsdebug. The answer is JSON on stdout; if time runs
out, every thread's stack goes to stderr.
"""

import faulthandler
import json
import os
import sys
from importlib import import_module


def _version(package: str) -> "str | None":
    """Without importing the package, which may be what hangs."""
    from importlib.util import find_spec

    if find_spec(package) is None:
        return None
    try:
        return str(import_module("importlib.metadata").version(package))
    except ImportError:
        return "(version unknown)"


def _waits_on_lock_files() -> bool:
    """Newer releases of torch take the kernel's lock on the file instead, and never remove it."""
    from importlib.util import find_spec

    spec = find_spec("torch")
    if spec is None or spec.origin is None:
        return False
    try:
        with open(os.path.join(os.path.dirname(spec.origin), "utils", "cpp_extension.py"), "rb") as file:
            return b"FileBaton(" in file.read()
    except OSError:
        return False


def python() -> "dict[str, object]":
    import sysconfig

    header = os.path.join(sysconfig.get_path("include", scheme="posix_prefix"), "Python.h")
    return {
        "executable": sys.executable,
        "version": list(sys.version_info[:3]),
        "header": header,
        "has_header": os.path.exists(header),
        "packages": {name: _version(name) for name in ("torch", "deepspeed", "debugpy")},
        "waits_on_lock_files": _waits_on_lock_files(),
    }


def torch() -> "dict[str, object]":
    module = import_module("torch")
    count = module.cuda.device_count() if module.cuda.is_available() else 0
    facts = {
        "cuda": module.version.cuda,
        "gpus": [module.cuda.get_device_name(index) for index in range(count)],
    }
    try:
        extension = import_module("torch.utils.cpp_extension")
    except ImportError:
        return facts
    nvcc = os.path.join(extension.CUDA_HOME, "bin", "nvcc") if extension.CUDA_HOME else None
    return {**facts, "nvcc": _output([nvcc, "--version"]) if nvcc and module.version.cuda else None}


def deepspeed() -> "dict[str, object]":
    import_module("deepspeed")
    return {"accelerator": import_module("deepspeed.accelerator").get_accelerator().device_name()}


def _output(command: "list[str]", source: str = "") -> "dict[str, object] | None":
    import subprocess

    try:
        done = subprocess.run(
            command,
            input=source,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        )
    except OSError:
        return None
    return {"ok": done.returncode == 0, "text": done.stdout.strip()}


def tools() -> "dict[str, object]":
    compiler = os.environ.get("CXX", "").split() or ["c++"]
    # torch's headers refuse GCC before 9.
    source = (
        "#include <optional>\n#if !defined(__clang__) && defined(__GNUC__) && __GNUC__ < 9\n"
        "#error too old version of GCC\n#endif\n"
    )
    return {
        "compiler_name": compiler[-1],
        "compiler": _output([*compiler, "--version"]),
        "trial": _output([*compiler, "-std=c++17", "-fsyntax-only", "-x", "c++", "-"], source),
        "ninja": _output(["ninja", "--version"]),
    }


def host(port: str) -> "dict[str, object]":
    """The one question that is put to dsdebug's own interpreter."""
    sys.path.insert(0, os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__)))))
    facts: dict[str, object] = import_module("dsdebug.probe.host").host_facts(int(port))
    return facts


def main(question: str, seconds: str, *arguments: str) -> None:
    # This folder's modules must not shadow the user's packages.
    sys.path[:] = [path for path in sys.path if path != os.path.dirname(os.path.realpath(__file__))]
    faulthandler.enable()
    faulthandler.dump_traceback_later(float(seconds), exit=True)
    with os.fdopen(os.dup(1), "w") as answer:
        os.dup2(2, 1)  # Libraries print as they load.
        json.dump(globals()[question](*arguments), answer)
    os._exit(0)  # Their exit handlers can hang too.


if __name__ == "__main__":
    main(*sys.argv[1:])
