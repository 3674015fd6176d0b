"""Sets of ranks as people write them: `0,2-3`."""

import re
from collections.abc import Iterable
from itertools import compress, groupby

from dsdebug.errors import UserError

MAX_RANK = 99_999


def parse_ranks(text: str) -> frozenset[int]:
    is_named = bytearray(MAX_RANK + 1)  # A set would take seconds over many long ranges.
    end = 0
    for part in text.split(","):
        match = re.fullmatch(r"\s*([0-9]{1,9})\s*(?:-\s*([0-9]{1,9})\s*)?", part)
        if not match:
            raise UserError(f"{text!r} is not a list of ranks. Write it like 0,2-3.")
        first, last = int(match[1]), int(match[2] or match[1])
        if first > last:
            raise UserError(f"the range {part.strip()} runs backwards. Write {last}-{first}.")
        if last > MAX_RANK:
            raise UserError(f"rank {last} is past the limit of {MAX_RANK}.")
        is_named[first : last + 1] = b"\1" * (last + 1 - first)
        end = max(end, last + 1)
    return frozenset(compress(range(end), is_named))


def format_ranks(ranks: Iterable[int]) -> str:
    runs = groupby(enumerate(sorted(set(ranks))), key=lambda pair: pair[1] - pair[0])
    spans = ([rank for _, rank in run] for _, run in runs)
    return ",".join(f"{span[0]}-{span[-1]}" if len(span) > 1 else str(span[0]) for span in spans)


def name_ranks(ranks: Iterable[int]) -> str:
    """`rank 3`, or `ranks 0-2,4`."""
    unique = set(ranks)
    return f"{'rank' if len(unique) == 1 else 'ranks'} {format_ranks(unique)}"
