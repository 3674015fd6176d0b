"""Finds a workspace's launch scripts, quickly: a training folder can hold millions of data files."""

import os
import re
from collections import deque
from itertools import islice
from pathlib import Path

MAX_FOLDERS = 2_000
MAX_DEPTH = 8
MAX_NAMES = 2_000  # looked at in one folder
MAX_NAMES_IN_ALL = 100_000
MAX_READS = 2_000
MAX_SCRIPTS = 200
MAX_BYTES = 65_536  # read from one file

_SUFFIXES = (".sh", ".bash", ".slurm", ".sbatch", ".pbs")
_SKIPPED = re.compile(
    r"\..*|node_modules|__pycache__|(site|dist)-packages|wandb|checkpoint-\d+|global_step\d+"
)
_ENVIRONMENT_MARKS = frozenset({"pyvenv.cfg", "conda-meta"})
_LAUNCHER = re.compile(
    rb"(?<![\w.-])(?:deepspeed|torchrun|srun|accelerate[ -]launch|torch\.distributed\.(?:run|launch))"
    rb"(?=[\s\"']|$)|--deepspeed\b|\bdeepspeed_stage_"
)
_NOT_A_LAUNCH = re.compile(rb"(?m)(?:^(?:\xef\xbb\xbf)?|\s)#.*|\b(?:pip3?|conda) +(?:un)?install\b.*")


def launch_scripts(workspace: Path) -> list[Path]:
    """Shell scripts that name a launcher, those nearest the top first."""
    found: list[Path] = []
    pending = deque([(workspace, 0)])
    names = reads = 0
    for _ in range(MAX_FOLDERS):
        if not pending or names > MAX_NAMES_IN_ALL:
            break
        folder, depth = pending.popleft()
        entries = _listing(folder)
        names += len(entries)
        if depth and any(entry.name in _ENVIRONMENT_MARKS for entry in entries):
            continue
        for entry in entries:
            if entry.name.endswith(_SUFFIXES) and os.path.isfile(entry):
                reads += 1
                found += [Path(entry.path)] if _names_a_launcher(entry.path) else []
                if reads == MAX_READS or len(found) == MAX_SCRIPTS:
                    return found
            elif (
                depth < MAX_DEPTH
                and entry.is_dir(follow_symlinks=False)
                and not _SKIPPED.fullmatch(entry.name)
            ):
                pending.append((Path(entry.path), depth + 1))
    return found


def _listing(folder: Path) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            return sorted(islice(entries, MAX_NAMES), key=lambda entry: entry.name)
    except OSError:
        return []


def _names_a_launcher(path: str) -> bool:
    try:
        with open(path, "rb") as file:
            return _LAUNCHER.search(_NOT_A_LAUNCH.sub(b"", file.read(MAX_BYTES))) is not None
    except OSError:
        return False
