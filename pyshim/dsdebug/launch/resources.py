"""Which devices of which hosts a launch uses: --include, --exclude, --num_nodes and --num_gpus."""

import re
from collections.abc import Mapping, Sequence

from dsdebug.errors import UserError
from dsdebug.launch.flags import LaunchRequest
from dsdebug.launch.hostfile import MAX_SLOTS

Resources = dict[str, Sequence[int]]


def select_resources(slot_counts: Mapping[str, int], request: LaunchRequest) -> Resources:
    """The devices in use on each host that has any, in the order of `slot_counts`."""
    active: Resources = {host: range(count) for host, count in slot_counts.items()}
    if request.include:
        named = _checked_filter("--include", request.include, slot_counts)
        active = {host: named[host] or slots for host, slots in active.items() if host in named}
    elif request.exclude:
        for host, dropped in _checked_filter("--exclude", request.exclude, slot_counts).items():
            active[host] = sorted(set(active[host]) - set(dropped)) if dropped else ()
    if request.num_nodes:
        active = dict(list(active.items())[: request.num_nodes])
    if request.num_gpus:
        active = dict.fromkeys(active, range(request.num_gpus))
    active = {host: slots for host, slots in active.items() if slots}
    if not active:
        cause = f"--exclude {request.exclude} leaves" if request.exclude else "the chosen hosts have"
        raise UserError(f"{cause} no device to run on.")
    return active


def parse_filter(flag: str, text: str) -> dict[str, list[int]]:
    """`a@b:0,2` is {"a": [], "b": [0, 2]}: no slots stands for the whole host."""
    named: dict[str, set[int]] = {}
    for part in text.split("@"):
        host, colon, slots = part.partition(":")
        numbers = slots.split(",") if colon else []
        if not host or not all(re.fullmatch(r"\s*[0-9]{1,9}\s*", number) for number in numbers):
            raise UserError(
                f"{flag} {text!r} is not a list of devices. Write it like localhost:0,2 or node1@node2:0,1."
            )
        named.setdefault(host, set()).update(map(int, numbers))
    return {host: sorted(slots) for host, slots in named.items()}


def parse_visible_devices(variable: str, text: str) -> tuple[str, ...]:
    """The devices that a variable such as CUDA_VISIBLE_DEVICES lists."""
    names = [name.strip() for name in text.strip().removesuffix(",").split(",")]
    if len(names) > MAX_SLOTS:
        raise UserError(f"{variable} is past the limit of {MAX_SLOTS} devices.")
    if all(re.fullmatch(r"[0-9]{1,9}", name) for name in names):
        return tuple(map(str, sorted(set(map(int, names)))))  # deepspeed sorts them too
    if all(name.startswith(("GPU-", "MIG-")) for name in names):
        return tuple(dict.fromkeys(names))
    raise UserError(
        f"{variable}={text} is not a list of devices. Set it like 0,1, or choose them with --num_gpus."
    )


def _checked_filter(flag: str, text: str, slot_counts: Mapping[str, int]) -> dict[str, list[int]]:
    named = parse_filter(flag, text)
    for host, slots in named.items():
        if host not in slot_counts:
            known = ", ".join(list(slot_counts)[:8]) + (", ..." if len(slot_counts) > 8 else "")
            raise UserError(
                f"{flag} names the host {host!r}, but the only hosts are: {known}. "
                f"Write it like {next(iter(slot_counts))}:0,1, and list other hosts in a --hostfile."
            )
        if slots and slots[-1] >= slot_counts[host]:
            raise UserError(
                f"{flag} names device {slots[-1]} of {host}, which has {slot_counts[host]}, numbered from 0."
            )
    return named
