"""Brace expansion: `a{b,c}` and `{1..3}`."""

import re
from itertools import pairwise

from dsdebug.configs.shell.lexer import read_word
from dsdebug.configs.shell.limits import check_depth, check_text, check_words
from dsdebug.configs.shell.syntax import Word

_RANGE = re.compile(r"(?:(-?\d{1,18})\.\.(-?\d{1,18})|([A-Za-z])\.\.([A-Za-z]))(?:\.\.-?(\d{1,18}))?")


def expand_braces(word: Word) -> list[Word]:
    if "{" not in word.bare:
        return [word]
    sources = _expand(word.source, word.bare)
    return [word] if sources == [word.source] else [read_word(source) for source in sources]


def _expand(source: str, bare: str, depth: int = 0) -> list[str]:
    check_depth(depth)
    results, copied = [""], 0
    for cuts in _groups(bare):
        start, end = cuts[0], cuts[-1]
        if start < copied:
            continue
        if len(cuts) > 2:
            spans = [slice(left + 1, right) for left, right in pairwise(cuts)]
            options = []
            for span in spans:
                options += _expand(source[span], bare[span], depth + 1)
                check_words(len(options))
        elif match := _RANGE.fullmatch(bare, start + 1, end):
            options = _sequence(match)
        else:
            continue
        check_words(len(results) * len(options))
        check_text(len(results) * len(options) * len(source) // 4)
        results = [result + source[copied:start] + option for result in results for option in options]
        copied = end + 1
    return [result + source[copied:] for result in results]


def _groups(bare: str) -> list[list[int]]:
    """For each pair of braces, the offsets of its `{`, its own commas and its `}`."""
    unclosed: list[list[int]] = []
    groups = []
    for match in re.finditer("[{,}]", bare):
        if match[0] == "{":
            unclosed.append([])
        if unclosed:
            unclosed[-1].append(match.start())
            if match[0] == "}":
                groups.append(unclosed.pop())
    return sorted(groups)


def _sequence(match: re.Match[str]) -> list[str]:
    first, last = (ord(match[3]), ord(match[4])) if match[3] else (int(match[1]), int(match[2]))
    step = int(match[5] or 1) or 1
    check_words(abs(last - first) // step)
    numbers = range(first, last + 1, step) if first <= last else range(first, last - 1, -step)
    if match[3]:
        return [chr(number) if chr(number).isalpha() else "\\" + chr(number) for number in numbers]
    is_padded = any(re.match(r"-?0\d", bound) for bound in (match[1], match[2]))
    width = max(len(match[1]), len(match[2])) if is_padded else 0
    return [str(number).zfill(width) for number in numbers]
