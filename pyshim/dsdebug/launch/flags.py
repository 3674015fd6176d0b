"""The flags of the `deepspeed` command, from release 0.12.6 on, read into a LaunchRequest."""

import argparse
from collections.abc import Sequence
from dataclasses import dataclass, fields
from itertools import islice
from typing import Any, NoReturn

from dsdebug.errors import UserError

_SWITCH: dict[str, Any] = {"action": "store_true"}
_NUMBER: dict[str, Any] = {"type": int, "metavar": "N"}
_LOG_LEVELS = ("debug", "info", "warning", "error", "critical")

# Spellings, help, and the rest of argparse's settings.
_FLAGS: tuple[tuple[str, str, dict[str, Any]], ...] = (
    ("--num_gpus --num_accelerators", "use the first N devices of each host", _NUMBER),
    ("-i --include", "use only these, as in localhost:0,2 or node1@node2:0", {"metavar": "DEVICES"}),
    ("-e --exclude", "use all but these", {"metavar": "DEVICES"}),
    ("--master_port", "the ranks' meeting port (29500, or a free one if that is taken)", _NUMBER),
    ("--module", "SCRIPT is a module, as with python -m", _SWITCH),
    ("--no_python", "SCRIPT is a program to run as it is", _SWITCH),
    ("--no_local_rank", "do not pass --local_rank=N to the script", _SWITCH),
    ("--enable_each_rank_log", "write each rank's output to a file in this folder", {"metavar": "FOLDER"}),
    ("--bind_cores_to_rank", "give each rank its own CPU cores, with numactl", _SWITCH),
    ("--bind_core_list", "the cores to share out, as in 0-3,8", {"metavar": "CORES"}),
    ("--save_pid", "write the launcher's process id to /tmp/PID.deepspeed", _SWITCH),
    ("--log_level", "error and critical hide the launcher's notes", {"choices": _LOG_LEVELS}),
    ("-q --quiet", "the same as --log_level error", _SWITCH),
    ("-H --hostfile", "a file of lines such as `node1 slots=8`", {"metavar": "FILE"}),
    ("--num_nodes", "use the first N hosts of the hostfile", _NUMBER),
    ("--master_addr", "the address of the first host", {"metavar": "ADDRESS"}),
    ("--no_ssh", "start only this host's share of the job", _SWITCH),
    ("--node_rank", "with --no_ssh, this host's place in the hostfile, from 0", _NUMBER),
    ("--force_multi", "launch as for several hosts, even with one", _SWITCH),
    ("--launcher", "several hosts: pdsh, openmpi, mpich, impi, mvapich or slurm", {"metavar": "NAME"}),
    ("--launcher_args", "several hosts: options for that launcher", {"dest": "backend_args"}),
    ("--ssh_port", "several hosts: the port of their ssh servers", _NUMBER),
    ("--no_ssh_check", "several hosts: do not try ssh first", _SWITCH),
    ("--venv_script", "several hosts: a script to source on each", {"metavar": "FILE"}),
    ("--elastic_training", "several hosts: elastic training, in releases that have it", _SWITCH),
    ("--min_elastic_nodes", "the fewest hosts for elastic training", _NUMBER),
    ("--max_elastic_nodes", "the most hosts for elastic training", _NUMBER),
    ("--autotuning", "refused: put `dsdebug exec --` before deepspeed instead", {"choices": ("tune", "run")}),
)
_STOCK_NAMES = frozenset(name for spellings, _, _ in _FLAGS for name in spellings.split())


@dataclass(frozen=True)
class LaunchRequest:
    """What a `deepspeed` command line asks for. A flag that was not given is None or False."""

    script: str
    script_args: tuple[str, ...] = ()
    launcher_args: tuple[str, ...] = ()  # deepspeed's flags as typed, without dsdebug's own options
    num_gpus: int | None = None
    include: str | None = None
    exclude: str | None = None
    master_port: int | None = None
    module: bool = False
    no_python: bool = False
    no_local_rank: bool = False
    enable_each_rank_log: str | None = None
    bind_cores_to_rank: bool = False
    bind_core_list: str | None = None
    save_pid: bool = False
    log_level: str | None = None
    quiet: bool = False
    hostfile: str | None = None
    num_nodes: int | None = None
    master_addr: str | None = None
    no_ssh: bool = False
    node_rank: int | None = None
    force_multi: bool = False
    launcher: str | None = None
    backend_args: str | None = None  # the value of --launcher_args
    ssh_port: int | None = None
    no_ssh_check: bool = False
    venv_script: str | None = None
    elastic_training: bool = False
    min_elastic_nodes: int | None = None
    max_elastic_nodes: int | None = None
    autotuning: str | None = None


def add_launcher_flags(parser: argparse.ArgumentParser) -> None:
    """Adds deepspeed's flags, the script and its arguments. Parse with `parse_with`."""
    group = parser.add_argument_group("deepspeed's flags")
    for spellings, summary, settings in _FLAGS:
        group.add_argument(*spellings.split(), help=summary, **settings)
    parser.add_argument("script", metavar="SCRIPT", help="the training script")
    parser.add_argument("script_args", metavar="ARGS", nargs=argparse.REMAINDER, help="its arguments")
    parser.set_defaults(launcher_args=())


def parse_with(parser: argparse.ArgumentParser, argv: Sequence[str]) -> argparse.Namespace:
    """Parses `argv`, raising UserError for a mistake.

    argparse alone would let the parser's other options spoil deepspeed's abbreviations, and would take
    some of the script's own arguments for ambiguous flags. So it sees only full names, up to the script.
    """
    actions = parser._option_string_actions
    words = iter(argv)
    spelled_out: list[str] = []
    as_typed: list[str] = []
    script = next(words, None)
    while script is not None and script.startswith("-") and script not in ("-", "--"):
        name, full_word, wants_value = _read_option(script, actions)
        value = list(islice(words, 1)) if wants_value else []
        spelled_out += [full_word, *value]
        if name in _STOCK_NAMES:
            as_typed += [script, *value]
        script = next(words, None)
    if script == "--":
        script = next(words, None)

    parser.error = refuse  # type: ignore[method-assign]
    namespace = parser.parse_args([*spelled_out, "--", "SCRIPT"])
    if not script:
        raise UserError("no script to run. Name one after the flags: dsdebug --num_gpus 2 train.py")
    script_args = list(words)
    namespace.script = script
    # deepspeed drops a `--` that directly follows the script.
    namespace.script_args = script_args[1:] if script_args[:1] == ["--"] else script_args
    namespace.launcher_args = as_typed
    return namespace


def request_from(namespace: argparse.Namespace) -> LaunchRequest:
    values: dict[str, Any] = {field.name: getattr(namespace, field.name) for field in fields(LaunchRequest)}
    values.update(script_args=tuple(namespace.script_args), launcher_args=tuple(namespace.launcher_args))
    # Scripts pass deepspeed's own defaults to mean "not given".
    for name in ("num_gpus", "num_nodes", "node_rank", "min_elastic_nodes", "max_elastic_nodes"):
        if values[name] == -1:
            values[name] = None
    for name in ("include", "exclude", "master_addr", "backend_args", "enable_each_rank_log"):
        values[name] = values[name] or None
    if values["enable_each_rank_log"] == "None":
        values["enable_each_rank_log"] = None
    return LaunchRequest(**values)


def parse_launcher_args(argv: Sequence[str]) -> LaunchRequest:
    """Reads the words that follow `deepspeed`."""
    parser = argparse.ArgumentParser(prog="deepspeed", add_help=False)
    add_launcher_flags(parser)
    return request_from(parse_with(parser, argv))


def _read_option(word: str, actions: dict[str, argparse.Action]) -> tuple[str, str, bool]:
    """The option's name, the word with that name in full, and whether the next word is its value."""
    if word.startswith("--"):
        typed, equals, value = word.partition("=")
        name = _full_name(typed, actions)
        return name, name + equals + value, not equals and actions[name].nargs is None
    # Short options run together, and the first that takes a value takes the rest of the word.
    for end, letter in enumerate(word[1:], start=2):
        if f"-{letter}" not in actions:
            raise _unknown_flag(word, actions)
        if actions[f"-{letter}"].nargs is None:
            return word[:2], word, end == len(word)
    return word[:2], word, False


def _full_name(typed: str, actions: dict[str, argparse.Action]) -> str:
    if typed in actions:
        return typed
    matches = [name for name in actions if name.startswith(typed)]
    matches = [name for name in matches if name in _STOCK_NAMES] or matches
    if not matches:
        raise _unknown_flag(typed, actions)
    if len(matches) > 1:
        raise UserError(f"{typed} is ambiguous: it could be {' or '.join(sorted(matches))}.")
    return matches[0]


def _unknown_flag(typed: str, actions: dict[str, argparse.Action]) -> UserError:
    from difflib import get_close_matches

    close = get_close_matches(typed[:100], actions, n=1, cutoff=0.75)
    advice = f"Did you mean {close[0]}?" if close else "The script's own arguments go after the script."
    return UserError(f"{typed} is not a flag of the launcher. {advice}")


def refuse(message: str) -> NoReturn:
    raise UserError(message)
