"""Takes out of pasted text what a terminal or a web page put into it."""

import re

_NO_BREAK_SPACE = "[\u00a0\u2007\u202f]"
_PROMPT = re.compile(
    r"""(?mx) ^[ \t]* (?:\([\w./+-]+\)[ ]?){0,3}                 # (env)
    (?: \[[\w.-]+@[^\]\n]{1,300}\][ ]?[$\#%]                     # [user@host folder]$
      | [\w.-]+@[\w.-]+ (?:[: ][^\n$\#%]{0,300})? [$\#%]         # user@host:folder$
      | (?: (?:ba)?sh-[\d.]+ | [~/][\w./-]* ) [$\#]              # bash-5.1$ or /folder#
      | [$%]
    ) (?:[ ]|\r?$)"""
)
# Nobody redirects to a file named like a flag, so this shows a prompt though the first one was not copied.
_CONTINUED_FLAG = re.compile(r"\\\r?\n> +--\w")


def as_typed(text: str) -> str:
    text = re.sub(rf"\\{_NO_BREAK_SPACE}+(?=\r?\n)", r"\\", text)
    commands = _PROMPT.split(re.sub(_NO_BREAK_SPACE, " ", text))
    if len(commands) == 1 and not _CONTINUED_FLAG.search(commands[0]):
        return commands[0]
    return "".join(map(_without_continuation_prompts, commands))


def _without_continuation_prompts(command: str) -> str:
    """A shell shows `> ` on every further line of a command, so one after a line without it redirects."""
    lines = command.split("\n")
    first = next((number for number, line in enumerate(lines) if line.strip()), 0)
    for number in range(first + 1, len(lines)):
        if not re.match(r">(?: |\r?$)", lines[number]):
            break
        lines[number] = lines[number][2:]
    return "\n".join(lines)
