"""Turns a fix into changes of the text that leave the rest, comments included, as it was."""

import json
import operator
import re
from itertools import takewhile

from dsdebug.configs.dsconfig.issue import Edit, Fix, Move, Remove, Rewrite, Set
from dsdebug.configs.dsconfig.schema import KeyPath
from dsdebug.configs.jsonc import Member, Node, parse_tolerant

_COMMA_NEXT = re.compile(r"(?:\s|//[^\n]*\n|/\*(?:[^*]|\*(?!/))*\*/)*,")
_REST_OF_LINE = re.compile(r"[ \t]*(\r?\n)?")


def member_at(root: Node, path: KeyPath) -> Member | None:
    node: Node | None = root
    member = None
    for key in path:
        members = reversed(node.members) if node else ()
        member = next((found for found in members if found.key == key and found.value), None)
        node = member.value if member else None
    return member


def apply_edits(text: str, edits: list[Edit]) -> str:
    for edit in sorted(edits, key=lambda edit: (edit.start, edit.end), reverse=True):
        text = text[: edit.start] + edit.text + text[edit.end :]
    return text


def edits_for(fix: Fix, text: str, root: Node) -> list[Edit]:
    """Empty when the fix cannot be made without losing something."""
    if isinstance(fix, Rewrite):
        return list(fix.edits)
    member = member_at(root, fix.path)
    if isinstance(fix, Set):
        if member and member.value:
            return [Edit(member.value.start, member.value.end, json.dumps(fix.value))]
        return _insertion(text, root, fix.path, json.dumps(fix.value))
    if member is None:
        return []
    if isinstance(fix, Remove):
        return removal(text, _block_of(root, fix.path), member)
    return _move(fix, text, root, member)


def _block_of(root: Node, path: KeyPath) -> Node:
    parent = member_at(root, path[:-1])
    return parent.value if parent and parent.value else root


def _move(fix: Move, text: str, root: Node, member: Member) -> list[Edit]:
    if member_at(root, fix.to) or member.value is None:
        return []
    if fix.path[:-1] == fix.to[:-1]:
        return [Edit(member.key_start, member.key_end, json.dumps(fix.to[-1]))]
    # The insertion depends on what the removal leaves, such as whether a comma is needed.
    without = apply_edits(text, removal(text, _block_of(root, fix.path), member))
    rest = parse_tolerant(without).root
    insertion = rest and _insertion(without, rest, fix.to, text[member.value.start : member.value.end])
    return [_difference(text, apply_edits(without, insertion))] if insertion else []


def _difference(old: str, new: str) -> Edit:
    """One edit over whole lines, so that it never splits a CRLF."""
    start = old.rfind("\n", 0, _shared_length(old, new)) + 1
    shared = _shared_length(old[start:][::-1], new[start:][::-1])
    kept = len(old[len(old) - shared :].partition("\n")[2])
    return Edit(start, len(old) - kept, new[start : len(new) - kept])


def _shared_length(one: str, other: str) -> int:
    return sum(takewhile(bool, map(operator.eq, one, other)))


def _indent_before(text: str, offset: int) -> str | None:
    """None when something else stands before `offset` on its line."""
    before = text[text.rfind("\n", 0, offset) + 1 : offset]
    return None if before.strip() else before


def removal(text: str, block: Node, member: Member) -> list[Edit]:
    start, end = member.key_start, member.value.end if member.value else member.key_end
    edits = []
    comma = _COMMA_NEXT.match(text, end)
    earlier = [other.value for other in block.members if other.key_start < start and other.value]
    if comma:
        end = comma.end()
    elif earlier and (previous := _COMMA_NEXT.match(text, earlier[-1].end)):
        edits.append(Edit(previous.end() - 1, previous.end(), ""))
    indent, rest = _indent_before(text, start), _REST_OF_LINE.match(text, end)
    if rest and rest.group(1) and indent is not None:
        start, end = start - len(indent), rest.end()
    elif rest and not rest.group(1) and comma:
        end = rest.end()
    return [*edits, Edit(start, end, "")]


def _insertion(text: str, block: Node, path: KeyPath, value: str) -> list[Edit]:
    """Adds the key as the first of its block, with any blocks that are missing around it."""
    while len(path) > 1 and (inner := block.get(path[0])):
        block, path = inner, path[1:]
    if block.kind != "object":
        return []
    for key in reversed(path[1:]):
        value = f"{{{json.dumps(key)}: {value}}}"
    entry = f"{json.dumps(path[0])}: {value}"
    if not block.members:
        return [Edit(block.start + 1, block.start + 1, entry)]
    first = block.members[0].key_start
    indent = _indent_before(text, first)
    if indent is None:
        return [Edit(first, first, f"{entry}, ")]
    # Straight after the brace, so that a comment above the first key stays with that key.
    newline = "\r\n" if "\r\n" in text else "\n"
    return [Edit(block.start + 1, block.start + 1, f"{newline}{indent}{entry},")]
