"""Runs at the start of every Python process of a job, and lets the program run whatever goes wrong.

Python 3.7 must be able to parse this file. Nothing else may live in its folder, which is on PYTHONPATH.
"""

import os
import sys


def _join_job(hook_folder: str) -> None:
    if sys.version_info[:2] < (3, 10):
        if {"RANK", "LOCAL_RANK", "SLURM_STEP_ID", "OMPI_COMM_WORLD_RANK", "PMI_RANK"} & set(os.environ):
            version = sys.version.split()[0]
            sys.stderr.write(f"dsdebug: off in this rank: it needs Python 3.10 or later, not {version}.\n")
        return
    # By path, since the program's interpreter may have another dsdebug, or none.
    package = os.path.dirname(os.path.dirname(hook_folder))
    if "dsdebug" not in sys.modules:
        from importlib.machinery import ModuleSpec, SourceFileLoader

        origin = os.path.join(package, "__init__.py")
        loader = SourceFileLoader("dsdebug", origin)
        module = sys.modules["dsdebug"] = type(sys)("dsdebug")
        module.__spec__ = ModuleSpec("dsdebug", loader, origin=origin, is_package=True)
        module.__file__, module.__path__ = origin, [package]
        loader.exec_module(module)

    # The user's own signal.py or json.py, on PYTHONPATH, is for the program and not for us.
    library = os.path.dirname(os.__file__)
    standard = [entry for entry in sys.path if entry in (library, os.path.join(library, "lib-dynload"))]
    loaded = set(sys.modules)
    sys.path[:0] = standard
    # Containers often forbid bytecode files. Without those of our own code, each start would compile debugpy.
    forbids_bytecode, sys.dont_write_bytecode = sys.dont_write_bytecode, False
    try:
        from dsdebug.rank.boot import boot, give_way

        boot()
    finally:
        sys.dont_write_bytecode = forbids_bytecode
        for entry in standard:
            sys.path.remove(entry)
    give_way(sys.modules.keys() - loaded)


def _leave_path(hook_folder: str) -> None:
    # Under a job that another copy of dsdebug started, that copy's hook is on the path too.
    sys.path[:] = [entry for entry in sys.path if not entry.endswith("/dsdebug/rank/hook")]
    # With a slash it stands for an empty PYTHONPATH, which beside other entries means the working folder.
    entries = [entry for entry in os.environ.get("PYTHONPATH", "").split(":") if entry != hook_folder]
    if len(entries) > 1 and hook_folder + "/" in entries and not sys.flags.ignore_environment:
        before = set(map(os.path.abspath, entries[: entries.index(hook_folder + "/")]))
        sys.path.insert(len(before), os.getcwd())
        sys.path[:] = dict.fromkeys(sys.path)


def _run_other_sitecustomize() -> None:
    ours = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, ours)


def _start() -> None:
    hook_folder = os.path.dirname(os.path.abspath(__file__))
    _leave_path(hook_folder)
    try:
        _run_other_sitecustomize()
    finally:
        if "PYTHON_DSDEBUG_JOB" in os.environ:
            try:
                _join_job(hook_folder)
            except KeyboardInterrupt:
                # Raised from here, Python would call it a fatal error of its own start-up.
                os._exit(130)
            except Exception as error:
                sys.stderr.write(f"dsdebug: off in process {os.getpid()}, which runs on: {error}\n")


_start()
