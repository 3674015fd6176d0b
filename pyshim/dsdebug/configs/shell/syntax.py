"""The parsed form of a script."""

from __future__ import annotations

from dataclasses import dataclass

from dsdebug.errors import UserError


class ShellSyntaxError(UserError):
    def __init__(self, line: int, cause: str) -> None:
        super().__init__(f"line {line + 1} is not valid bash: {cause}")


@dataclass(frozen=True)
class Text:
    text: str
    quoted: bool


@dataclass(frozen=True)
class Parameter:
    source: str
    quoted: bool
    name: str
    prefix: str = ""  # "#" for a length, "!" for indirection or keys
    index: Parts | None = None
    operator: str = ""
    operands: tuple[Parts, ...] = ()


@dataclass(frozen=True)
class Substitution:
    source: str
    quoted: bool
    code: str


@dataclass(frozen=True)
class Arithmetic:
    source: str
    quoted: bool
    expression: Parts


Part = Text | Parameter | Substitution | Arithmetic
Parts = tuple[Part, ...]


@dataclass(frozen=True)
class Word:
    parts: Parts
    source: str = ""
    bare: str = ""  # the source with all that is quoted or expanded blanked out, for brace expansion
    items: tuple[Word, ...] | None = None  # the list in NAME=(...)


@dataclass(frozen=True)
class Assignment:
    name: str
    index: Parts | None
    append: bool
    value: Word


@dataclass
class Redirect:
    operator: str
    descriptor: str
    target: Word  # a here-document's body takes the delimiter's place once its line has ended


@dataclass(frozen=True)
class Simple:
    assignments: tuple[Assignment, ...]
    words: tuple[Word, ...]
    redirects: tuple[Redirect, ...]
    line: int | None  # None in text that is not the user's own file: eval, source, substitutions


@dataclass(frozen=True)
class Test:
    """`[[ ... ]]`."""

    words: tuple[Word, ...]


@dataclass(frozen=True)
class Calculation:
    """`(( ... ))`, or the three parts of a counting loop's head."""

    expressions: tuple[Parts, ...]


@dataclass(frozen=True)
class Located:
    """A condition, with what it takes to tell the user about it."""

    command: Command
    source: str
    line: int | None


@dataclass(frozen=True)
class Block:
    commands: tuple[Command, ...]


@dataclass(frozen=True)
class Subshell:
    body: Command


@dataclass(frozen=True)
class Pipeline:
    stages: tuple[Command, ...]


@dataclass(frozen=True)
class Chain:
    """Commands joined by `&&` and `||`: one operator fewer than links."""

    links: tuple[Located, ...]
    operators: tuple[str, ...]


@dataclass(frozen=True)
class Negation:
    body: Command


@dataclass(frozen=True)
class Redirected:
    body: Command
    redirects: tuple[Redirect, ...]


@dataclass(frozen=True)
class If:
    branches: tuple[tuple[Located, Command], ...]
    otherwise: Command


@dataclass(frozen=True)
class While:
    condition: Located
    body: Command
    step: Command = Block(())


@dataclass(frozen=True)
class For:
    name: str
    words: tuple[Word, ...] | None  # None for the positional parameters
    body: Command
    is_menu: bool = False


@dataclass(frozen=True)
class CaseItem:
    patterns: tuple[Word, ...]
    body: Command
    terminator: str


@dataclass(frozen=True)
class Case:
    subject: Word
    items: tuple[CaseItem, ...]
    line: int | None


@dataclass(frozen=True)
class Function:
    name: str
    body: Command


@dataclass(frozen=True)
class Invalid:
    """Bash runs a script up to its first syntax error, so the error is a command too."""

    error: ShellSyntaxError


Command = (
    Simple | Test | Calculation | Located | Block | Subshell | Pipeline | Chain | Negation | Redirected
    | If | While | For | Case | Function | Invalid
)  # fmt: skip
