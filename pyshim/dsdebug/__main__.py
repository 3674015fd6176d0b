"""Starts dsdebug as `python -m dsdebug`, or by this file's path where it is not installed."""

import os
import sys

if __name__ == "__main__":
    if sys.version_info[:2] < (3, 10):
        sys.exit(f"dsdebug: needs Python 3.10 or later; {sys.executable} is {sys.version.split()[0]}.")
    package = os.path.dirname(os.path.abspath(__file__))
    # A random.py in the working folder must not stand in for the standard library's.
    here = os.getcwd() if os.stat(".").st_nlink else ""  # It may have been deleted.
    sys.path[:] = [entry for entry in sys.path if entry not in ("", here, package)]
    if os.path.isdir(os.path.join(package, "_libs")):
        sys.path.insert(0, os.path.join(package, "_libs"))
        sys.dont_write_bytecode = False  # The bundle comes with none, and would compile at each start.
    if not __package__:
        from importlib import util

        spec = util.spec_from_file_location("dsdebug", os.path.join(package, "__init__.py"))
        assert spec is not None
        assert spec.loader is not None
        sys.modules["dsdebug"] = util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules["dsdebug"])

    from dsdebug.cli import main

    status = main()
    if status and "pydevd" in sys.modules:  # A stock debugger would stop at our own SystemExit.
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(status)
    sys.exit(status)
