"""Lists of hosts: DeepSpeed's hostfiles and Slurm's node lists."""

import math
import re
from collections.abc import Mapping
from itertools import product

from dsdebug.errors import UserError

DEFAULT_HOSTFILE = "/job/hostfile"
MAX_HOSTFILE_CHARACTERS = 4_000_000
MAX_HOSTS = 100_000
MAX_SLOTS = 1024
MAX_NAME_LENGTH = 255

# As for DeepSpeed, anything may follow the count (`max_slots=8`, a comment), but not more of a number.
_ENTRY = re.compile(r"(\S+)\s+slots=([0-9]{1,9})(?![.,]?\d)")
_NODE_PATTERN = re.compile(r"(?:[^\s,\[\]]|\[[^\[\]]*\])+")
_NODE_RANGE = re.compile(r"([0-9]{1,9})(?:-([0-9]{1,9}))?")


def read_hostfile(path: str) -> dict[str, int]:
    """Each host's number of slots, in the file's order."""
    return parse_hostfile(hostfile_text(path), path)


def hostfile_text(path: str) -> str:
    try:
        with open(path, encoding="utf-8", errors="replace") as file:
            text = file.read(MAX_HOSTFILE_CHARACTERS + 1)
    except OSError as error:
        raise UserError(f"cannot read the hostfile {path}: {error.strerror}.") from None
    if len(text) > MAX_HOSTFILE_CHARACTERS:
        raise UserError(f"the hostfile {path} is past the limit of {MAX_HOSTFILE_CHARACTERS:,} characters.")
    return text


def parse_hostfile(text: str, path: str = "hostfile") -> dict[str, int]:
    slots: dict[str, int] = {}
    for number, raw_line in enumerate(text.removeprefix("\ufeff").split("\n"), start=1):
        line = raw_line.strip()
        if not line or line.startswith("#"):
            continue
        where = f"{path}, line {number}"
        entry = _ENTRY.match(line)
        if not entry:
            raise UserError(f"{where}: {line[:80]!r} is not a hostfile entry. Write it like `node1 slots=8`.")
        host, count = entry[1], int(entry[2])
        if not _is_host_name(host):
            raise UserError(f"{where}: {host[:80]!r} is not a host name.")
        if host in slots:
            raise UserError(f"{where}: {host} is listed twice. Give each host one line, with all its slots.")
        if count > MAX_SLOTS:
            raise UserError(f"{where}: {count} slots is past the limit of {MAX_SLOTS} for a host.")
        slots[host] = count
    if not slots:
        raise UserError(f"the hostfile {path} lists no host. Give each a line like `node1 slots=8`.")
    return slots


def slurm_hosts(environ: Mapping[str, str]) -> tuple[str, ...]:
    """The hosts of the Slurm allocation that we are in, if any."""
    return expand_node_list(environ.get("SLURM_JOB_NODELIST") or environ.get("SLURM_NODELIST") or "")


def expand_node_list(text: str) -> tuple[str, ...]:
    """`node[01-03,7],login` is node01, node02, node03, node7 and login."""
    if _NODE_PATTERN.sub("", text).replace(",", "").strip():
        raise _bad_node_list(text, "its brackets do not pair up")
    hosts: list[str] = []
    for pattern in _NODE_PATTERN.findall(text):
        pieces = re.split(r"[\[\]]", pattern)
        ranges = [_node_ranges(piece, text) for piece in pieces[1::2]]
        count = math.prod(sum(len(numbers) for numbers, _ in group) for group in ranges)
        if len(hosts) + count > MAX_HOSTS:
            raise _bad_node_list(text, f"it is past the limit of {MAX_HOSTS:,} hosts")
        choices = [[str(n).zfill(width) for numbers, width in group for n in numbers] for group in ranges]
        for chosen in product(*choices):
            pieces[1::2] = chosen
            hosts.append("".join(pieces))
            if not _is_host_name(hosts[-1]):
                raise _bad_node_list(text, f"{hosts[-1][:80]!r} is not a host name")
    return tuple(dict.fromkeys(hosts))


def _node_ranges(inside_brackets: str, text: str) -> list[tuple[range, int]]:
    """Each range of numbers, with the width that they are padded to."""
    ranges = []
    for part in inside_brackets.split(","):
        match = _NODE_RANGE.fullmatch(part)
        numbers = range(int(match[1]), int(match[2] or match[1]) + 1) if match else None
        if not match or not numbers:
            raise _bad_node_list(text, f"{part[:80]!r} is not a number or a rising range")
        ranges.append((numbers, len(match[1])))
    return ranges


def _is_host_name(name: str) -> bool:
    # ssh would take a leading dash for an option.
    return name.isprintable() and len(name) <= MAX_NAME_LENGTH and name[0] != "-" and "\ufffd" not in name


def _bad_node_list(text: str, reason: str) -> UserError:
    return UserError(f"cannot read the Slurm node list {text[:80]!r}: {reason}.")
