"""Which commands start a distributed job, and with how many ranks."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from dsdebug.configs.model import Body
from dsdebug.errors import UserError
from dsdebug.launch.flags import LaunchRequest, parse_launcher_args

_PROGRAMS = {
    "deepspeed": "deepspeed", "deepspeed.pt": "deepspeed", "ds": "deepspeed", "torchrun": "torchrun",
    "accelerate-launch": "accelerate", "srun": "srun", "mpirun": "mpirun", "mpiexec": "mpirun",
}  # fmt: skip
MODULES = {
    "deepspeed.launcher.runner": "deepspeed",
    "torch.distributed.run": "torchrun",
    "torch.distributed.launch": "torchrun",
    "accelerate.commands.launch": "accelerate",
}
# These start the launcher in a way that matters, so they stay in the command.
_RUNNERS = frozenset({
    "apptainer", "conda", "mamba", "micromamba", "ncu", "nsys", "numactl", "pdm", "pipenv", "pixi",
    "poetry", "singularity", "taskset", "uv",
})  # fmt: skip
_CHORES = frozenset({
    "cat", "cp", "date", "echo", "hostname", "ip", "ls", "mkdir", "nproc", "nvidia-smi", "pkill", "rm",
    "rsync", "tar", "true",
})  # fmt: skip
_RANK_FLAGS = {
    "torchrun": r"--nproc(?:[-_]per[-_]node)?",
    "accelerate": r"--num[-_]processes",
    "srun": r"-n|--ntasks",
    "mpirun": r"--?np?",
}
_NODE_FLAGS = r"--nnodes|--num[-_]machines|--nodes|-N"
_CONFIG_FLAG = re.compile(r"--(?:deepspeed|ds)(?:[-_]config)?(?:[-_](?:file|path))?")
_SYSTEM_FOLDERS = ("/bin", "/usr/bin", "/usr/local/bin")
_PLACEHOLDER = re.compile(r"\$\{[^}]*\}|[\U00100000-\U0010fffd]")


@dataclass(frozen=True)
class Launcher:
    kind: str
    start: int  # where its own flags begin in the argv
    is_wrapped: bool = False


def is_python(word: str) -> bool:
    return re.fullmatch(r"python[0-9.]*", os.path.basename(word)) is not None


def recognise(argv: Sequence[str]) -> Launcher | None:
    if argv and os.path.basename(argv[0]) in _RUNNERS:
        for offset in range(2, min(len(argv), 24)):
            if argv[offset - 1] in ("install", "add", "remove", "show", "list", "activate", "create"):
                break
            if argv[offset - 1] not in ("-n", "--name", "--with") and (found := _direct(argv[offset:])):
                return Launcher(found.kind, found.start + offset, True)
        return None
    return _direct(argv)


def _direct(argv: Sequence[str]) -> Launcher | None:
    position = 0
    if argv and is_python(argv[0]):
        position = 1
        while position < len(argv) and re.fullmatch(r"-[BOEsuI]+|-[WX].*", argv[position]):
            position += 2 if argv[position] in ("-W", "-X") else 1
    name, following = [*argv[position : position + 2], "", ""][:2]
    if position and name.startswith("-m"):
        kind = MODULES.get(name[2:] or following)
        return Launcher(kind, position + 1 + (name == "-m")) if kind else None
    name = os.path.basename(name)
    if (name, following) == ("accelerate", "launch"):
        return Launcher("accelerate", position + 2)
    if name not in _PROGRAMS or following in ("", "--help", "-h", "--version"):
        return None
    command = next((word for word in argv[position + 1 :] if not re.match(r"[-\d]|\W$", word)), "")
    is_chore = name == "srun" and (command in _CHORES or "hostname" in argv)
    return None if is_chore else Launcher(_PROGRAMS[name], position + 1)


def environment_python(launcher: str) -> str | None:
    """The interpreter that a launcher named by its full path belongs to, unless that is the system's."""
    folder = os.path.dirname(launcher)
    if is_python(launcher):
        return launcher if folder else None
    if os.path.basename(folder) != "bin" or folder in _SYSTEM_FOLDERS or folder.endswith("/.local/bin"):
        return None
    return f"{folder}/python"


@dataclass(frozen=True)
class DeepSpeedLine:
    launcher_args: tuple[str, ...]
    script: str
    script_args: tuple[str, ...]
    request: LaunchRequest  # parsed with a stand-in for each unknown value
    is_exact: bool


def split_deepspeed(words: Sequence[str]) -> DeepSpeedLine:
    """Parts the words after `deepspeed`, though some may not be known yet. Raises UserError."""
    stand_ins = [_PLACEHOLDER.sub("1", word) for word in words]
    request = parse_launcher_args(stand_ins)
    count = len(request.launcher_args)
    script = count + (words[count] == "--")
    rest = words[len(words) - len(request.script_args) :]
    is_exact = stand_ins[:count] == list(words[:count])
    return DeepSpeedLine(tuple(words[:count]), words[script], tuple(rest), request, is_exact)


def without_module_flag(launcher_args: Sequence[str]) -> list[str]:
    return [word for word in launcher_args if not is_module_flag(word)]


def is_module_flag(word: str) -> bool:
    return len(word) > 3 and "--module".startswith(word)


def _flag(words: Sequence[str], pattern: str) -> tuple[int, str] | None:
    """The last such flag before the script: the index of the word that holds its value, and the value."""
    found = None
    for index, word in enumerate(words):
        if word.endswith(".py"):
            break
        if re.fullmatch(pattern, word) and index + 1 < len(words):
            found = index + 1, words[index + 1]
        elif match := re.fullmatch(rf"(?:{pattern})(?:=|(?<=^-.)(?=\d))(.*)", word):
            found = index, match[1]
    return found


def rank_count(body: Body) -> int | None:
    """How many ranks an entry starts, if it says."""
    if "command" not in body:
        return _deepspeed_ranks([*_words(body.get("launcherArgs")), "script"], body.get("env") or {})
    argv = _words(body["command"])
    launcher = recognise(argv)
    if launcher is None:
        return None
    words = argv[launcher.start :]
    if launcher.kind == "deepspeed":
        return _deepspeed_ranks(words, body.get("env") or {})
    count = (_flag(words, _RANK_FLAGS[launcher.kind]) or (0, "1" * (launcher.kind == "torchrun")))[1]
    nodes = (_flag(words, _NODE_FLAGS) or (0, "1"))[1] if launcher.kind == "torchrun" else "1"
    return int(count) * int(nodes) if re.fullmatch(r"[0-9]{1,6} [0-9]{1,6}", f"{count} {nodes}") else None


def _words(value: Any) -> list[str]:
    return [str(word) for word in value] if isinstance(value, list) else []


def _deepspeed_ranks(words: Sequence[str], env: Mapping[str, Any]) -> int | None:
    try:
        request = split_deepspeed(words).request
    except UserError:
        return None
    is_unknown = _flag(words, r"--num_\w+|-i|--i\w*") and any(
        _PLACEHOLDER.search((_flag(words, flag) or (0, ""))[1])
        for flag in ("--num_[ga]\\w*", "--num_n\\w*", "-i|--i\\w*")
    )
    if is_unknown or request.exclude:
        return None
    if request.include:
        slots = [host.partition(":")[2] for host in request.include.split("@")]
        return sum(slot.count(",") + 1 for slot in slots) if all(slots) else None
    if request.hostfile and not request.num_nodes:
        return None
    devices = str(env.get("CUDA_VISIBLE_DEVICES", ""))
    count = request.num_gpus or (devices.count(",") + 1 if re.fullmatch(r"[0-9]+(,[0-9]+)*", devices) else 0)
    return count * (request.num_nodes or 1) or None


def with_ranks(body: Body, count: int) -> Body | None:
    """The same entry with `count` ranks on this host, or None if its flags cannot say that."""
    if count < 1 or body.get("type") != "deepspeed" or body.get("request") != "launch":
        return None
    if "command" not in body:
        return _deepspeed_with_ranks(body, count)
    argv = _words(body["command"])
    launcher = recognise(argv)
    if launcher is None or launcher.kind == "deepspeed":
        return None
    words = argv[launcher.start :]
    found = _flag(words, _RANK_FLAGS[launcher.kind])
    if (_flag(words, _NODE_FLAGS) or (0, "1"))[1] != "1" or (
        found is None and launcher.kind in ("srun", "mpirun")
    ):
        return None
    if launcher.kind == "accelerate" and count == 1 and "--multi_gpu" in words:
        return None
    if found is None:
        words[:0] = ["--nproc_per_node" if launcher.kind == "torchrun" else "--num_processes", str(count)]
    else:
        words[found[0]] = words[found[0]].removesuffix(found[1]) + str(count)
    return {**body, "command": argv[: launcher.start] + words}


def _deepspeed_with_ranks(body: Body, count: int) -> Body | None:
    words = body.get("launcherArgs", [])
    try:
        request = split_deepspeed([*_words(words), "script"]).request
    except UserError:
        return None
    if not isinstance(words, list) or request.exclude or request.hostfile or (request.num_nodes or 1) > 1:
        return None
    words, env = list(words), body.get("env") or {}
    include, number = _flag(words, r"-i|--i\w*"), _flag(words, r"--num_[ga]\w*")
    if number:
        words[number[0]] = words[number[0]].removesuffix(number[1]) + str(count)
    elif include:
        # The user picked these devices, perhaps because the others are someone else's.
        host, _, slots = include[1].partition(":")
        if not (kept := _first_devices(slots or ",".join(map(str, range(count))), count)):
            return None
        words[include[0]] = words[include[0]].removesuffix(include[1]) + f"{host}:{kept}"
    elif env.get("CUDA_VISIBLE_DEVICES"):
        kept = _first_devices(env["CUDA_VISIBLE_DEVICES"], count)
        return {**body, "launcherArgs": ["--include", f"localhost:{kept}", *words]} if kept else None
    else:
        words[:0] = ["--num_gpus", str(count)]
    return {**body, "launcherArgs": words}


def _first_devices(devices: str, count: int) -> str | None:
    numbers = devices.split(",")
    return ",".join(numbers[:count]) if len(numbers) >= count and all(map(str.isdigit, numbers)) else None


def named_ds_config(words: Sequence[str]) -> str | None:
    """`--deepspeed` takes a path in some programs and is a bare switch in others."""
    for word, following in zip(words, [*words[1:], ""], strict=False):
        flag, equals, value = word.partition("=")
        value = value if equals else following
        is_path = re.search(r"\.\w+$|/", value) and not value.startswith(("-", "{"))
        if _CONFIG_FLAG.fullmatch(flag) and is_path and not value.endswith(".py"):
            return value
    return None


def pitfalls(line: DeepSpeedLine, env: Mapping[str, Any]) -> list[str]:
    """What a `deepspeed` command does that its author may not expect."""
    notes = []
    request = line.request
    if env.get("CUDA_VISIBLE_DEVICES") and (request.num_gpus or request.include or request.exclude):
        flag = "--num_gpus" if request.num_gpus else "--include" if request.include else "--exclude"
        notes.append(
            f"{flag} overrides CUDA_VISIBLE_DEVICES, which deepspeed then ignores. "
            "To choose devices, use only --include localhost:N,M."
        )
    for word in line.script_args:
        flag = word.partition("=")[0]
        if flag in ("--master_port", "--master_addr", "--num_gpus", "--num_nodes", "--include", "--hostfile"):
            notes.append(
                f"{flag} comes after the script, so it reaches the script, not the launcher. "
                'If it is meant for the launcher, move it to "launcherArgs".'
            )
    return notes
