"""Changes an input a token at a time. Changed bytes seldom get past a parser, to the code behind it."""

import random
import re
from collections.abc import Sequence

_TOKEN = re.compile(rb"[A-Za-z_]+|[0-9]+|.", re.DOTALL)
_PHRASE = re.compile(rb"""\$\{[^{}]*\}|\$\(\([^()]*\)\)|\$\([^()]*\)|"[^"\n]*"|[^\s;,]+""")
_AWKWARD = (
    *("", "0", "-1", "08", "99999999999", "9" * 30, "9" * 4400, "1e999", "1e308", "0.5", "nan", "inf"),
    *("null", "true", "[]", "{}", '""', "[[]]", '{"a":1}', '"auto"', "\\", "\r", "\r\n", "\t", "\0"),
    *("\u00b2", "\u0663", "\u00e9", "\u2028", "\ufeff", "\U00100001", "\\ud800", "\\U99999999", "\\u0000"),
    *("$X", "$1", "$(x)", "a" * 300),
)


class TokenMutator:
    def __init__(self, seeds: Sequence[bytes]) -> None:
        self._seeds = [_TOKEN.findall(seed) for seed in seeds]
        self._phrases = sorted({phrase for seed in seeds for phrase in _PHRASE.findall(seed)})
        self._lines = sorted({line for seed in seeds for line in seed.splitlines(keepends=True)})

    def mutate(self, data: bytes, chance: random.Random) -> bytes:
        if chance.random() < 0.5:
            return self._splice(data, chance)
        tokens = _TOKEN.findall(data) or [b""]
        for _ in range(chance.randint(1, 3)):
            words = [index for index, token in enumerate(tokens) if token[:1].isalnum()]
            at = chance.choice(words) if words and chance.random() < 0.7 else chance.randrange(len(tokens))
            tokens[at] = self._replacement(tokens, at, chance)
        return b"".join(tokens)

    def _splice(self, data: bytes, chance: random.Random) -> bytes:
        """The seeds' whole words and lines are the dictionary. With them, an input mostly still parses."""
        phrases = list(_PHRASE.finditer(data))
        if phrases and chance.random() < 0.8:
            start, end = chance.choice(phrases).span()
            return data[: chance.choice((start, start, end))] + chance.choice(self._phrases) + data[end:]
        lines = data.splitlines(keepends=True)
        lines.insert(chance.randint(0, len(lines)), chance.choice(self._lines))
        return b"".join(lines)

    def _replacement(self, tokens: list[bytes], at: int, chance: random.Random) -> bytes:
        kind = chance.random()
        if kind < 0.5:
            return chance.choice(_AWKWARD).encode()
        if kind < 0.6:  # Repeats bring out deep recursion and patterns that backtrack.
            return b"".join(tokens[at : at + chance.randint(1, 4)]) * chance.choice((2, 40, 1000))
        seed = chance.choice(self._seeds)
        start = chance.randrange(len(seed))
        return b"".join(seed[start : start + chance.choice((1, 1, 3, 10))])
