"""Debug configs for a shell script or a pasted command line."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from dsdebug.configs import credentials, launchers
from dsdebug.configs.entries import Entries, editor_would_expand, label_of
from dsdebug.configs.from_python import is_driver_file
from dsdebug.configs.model import DebugConfig, Generated, Input
from dsdebug.configs.preparation import needed_work
from dsdebug.configs.shell.evaluate import Script
from dsdebug.configs.shell.state import Call, Context, Write
from dsdebug.configs.shell.unknowns import MARK, Choice, Unknown, is_known
from dsdebug.diagnose.secrets import redact_text
from dsdebug.errors import UserError

MAX_CONFIGS = 32
MAX_VARIANTS = 6

_READ_BY_LIBRARIES = re.compile(r"(CUDA|NCCL|TORCH|PYTORCH|PYTHON|HF|DS|OMP|WANDB|MASTER)(_|PATH)")
_TRAINING_TOOLS = frozenset({"axolotl", "colossalai", "llamafactory-cli", "swift", "trl", "xtuner"})


def from_shell(
    path: Path | None, text: str, workspace: Path, values: Mapping[str, str], script_args: Sequence[str]
) -> Generated:
    if path is None:
        text = re.sub(r"\A\s*[$%] ", "", text)  # the prompt, copied along
    script = Script(text, str(path or "bash"), _may_launch, credentials.is_secret)
    context = script.evaluate(str(workspace), values, script_args)
    if path and (folder := _better_start(context, path, workspace)):
        context = script.evaluate(folder, values, script_args)
    label = label_of(path, workspace) if path else ""
    readings = [_Reading(variant, workspace, label) for variant in _variants(script, context, script_args)]
    configs = _distinct([config for reading in readings for config in reading.configs()])
    notes = [note for reading in readings for note in reading.notes()]
    if len(configs) > MAX_CONFIGS:
        notes.append(
            f"The script has more than {MAX_CONFIGS} launches; only the first {MAX_CONFIGS} get a config."
        )
        del configs[MAX_CONFIGS:]
    work = next(filter(None, (reading.work() for reading in readings)), None)
    if path is None:
        if not configs:
            raise UserError(
                "found no launch in the command. Expected deepspeed, torchrun, accelerate launch or srun"
            )
        notes += [f"The command also {work}, which the config leaves out."] if work else []
    else:
        readings.append(whole := _Reading(context, workspace, label))
        is_unsure = len(readings) > 2 or any(reading.has_open_lists() for reading in readings)
        configs.insert(0 if work or is_unsure else len(configs), whole.script_config(path, text))
        notes += _script_notes(work, len(configs) > 1, text)
    inputs = {name: wanted for reading in readings for name, wanted in reading.entries.inputs.items()}
    notes += [note for reading in readings for note in reading.entries.notes]
    return Generated(tuple(configs), _used(inputs, configs), tuple(dict.fromkeys(notes)))


def _used(inputs: Mapping[str, Input], configs: Sequence[DebugConfig]) -> tuple[Input, ...]:
    text = repr([config.body for config in configs])
    return tuple(wanted for name, wanted in inputs.items() if f"${{input:{name}}}" in text)


def _script_notes(work: str | None, has_launch: bool, text: str) -> list[str]:
    notes = []
    if work:
        notes.append(
            f"The script {work} before it launches, so the config that runs the whole script comes first."
        )
    if not has_launch:
        notes.append(
            "Found no launch in the script. Its config runs all of it; any rank that starts joins the job."
        )
    if "\r\n" in text:
        notes.append(
            "The script has Windows line endings, which bash rejects. Save it with LF to run it whole."
        )
    return notes


def _may_launch(call: Call) -> bool:
    return launchers.recognise(call.argv) is not None or _launches_by_itself(call)


def _launches_by_itself(call: Call) -> bool:
    """A program that is no launcher by name, but takes DeepSpeed's flags or starts one."""
    head, *rest = call.argv
    program = next((word for word in rest if word.endswith(".py")), None)
    if call.is_captured:
        return False
    if MARK.match(os.path.basename(head)):
        return program is not None or not rest
    if os.path.basename(head) in _TRAINING_TOOLS:
        return any(word in ("train", "sft", "pt", "rlhf", "dpo", "grpo", "run") for word in rest[:1])
    if not launchers.is_python(head):
        return False
    takes_flags = any(re.match(r"--(deepspeed|ds_config|zero[-_]stage)", word) for word in rest)
    return takes_flags or (program is not None and is_driver_file(Path(call.cwd, program)))


def _launches(context: Context) -> list[tuple[int, Call]]:
    calls = [(index, event) for index, event in enumerate(context.events) if isinstance(event, Call)]
    named = [(index, call) for index, call in calls if launchers.recognise(call.argv)]
    return named or [(index, call) for index, call in calls if _launches_by_itself(call)]


def _better_start(context: Context, path: Path, workspace: Path) -> str | None:
    """A script says nothing of where it is run from; the folder in which its program exists does."""
    launches = _launches(context)
    program = next((word for _, call in launches[:1] for word in call.argv if word.endswith(".py")), None)
    if program is None or not is_known(program):
        return None
    found = os.path.normpath(os.path.join(launches[0][1].cwd, program))
    if os.path.exists(found) or found in context.files:
        return None
    relative = os.path.relpath(found, workspace)
    folders = [folder for folder in path.parents if folder.is_relative_to(workspace)] or list(path.parents)[
        :3
    ]
    return next((str(folder) for folder in folders if os.path.isfile(folder / relative)), None)


def _texts(call: Call) -> list[str]:
    return [*call.argv, call.cwd, *(v.value for v in call.variables.values() if isinstance(v.value, str))]


def _open_choice(context: Context) -> Choice | None:
    """A condition that changes how many words a launch has. An input cannot say that: it is one word."""
    for _, call in _launches(context):
        lists = [unknown for unknown in context.unknowns.within(_texts(call)) if not unknown.is_one_word]
        for unknown in [*context.unknowns.within(call.argv[:1]), *lists]:
            if unknown.choice and not unknown.choice.is_loop:
                return unknown.choice
    return None


def _variants(script: Script, context: Context, script_args: Sequence[str]) -> list[Context]:
    settled: list[Context] = []
    pending = [context]
    while pending:
        current = pending.pop(0)
        choice, setting = _open_choice(current), current.setting
        if choice is None or choice in setting.choices or len(settled) + len(pending) + 2 > MAX_VARIANTS:
            settled.append(current)
            continue
        pending[:0] = [
            script.evaluate(setting.cwd, setting.values, script_args, {**setting.choices, choice: side})
            for side in (True, False)
        ]
    return settled


def _distinct(configs: Sequence[DebugConfig]) -> list[DebugConfig]:
    kept: dict[str, DebugConfig] = {}
    uses: dict[str, int] = {}
    for config in configs:
        name, identity = config.body["name"], repr({**config.body, "name": ""})
        if identity not in kept:
            uses[name] = uses.get(name, 0) + 1
            numbered = name if uses[name] == 1 else f"{name} ({uses[name]})"
            kept[identity] = replace(config, body={**config.body, "name": numbered})
    return list(kept.values())


class _Reading:
    """The configs of one finished pass over the script."""

    def __init__(self, context: Context, workspace: Path, label: str) -> None:
        self.entries = Entries(workspace, context.unknowns, context.argument_names)
        self._context = context
        self._label = label
        self._launches = _launches(context)

    def configs(self) -> list[DebugConfig]:
        calls = {repr(call): call for _, call in self._launches}
        return [self._config(call) for call in list(calls.values())[: MAX_CONFIGS + 1]]

    def work(self) -> str | None:
        if not self._launches:
            return None
        skipped = {index for index, _ in self._launches}
        for index, call in (self._launches[0], self._launches[-1]):
            earlier = [
                event for number, event in enumerate(self._context.events[:index]) if number not in skipped
            ]
            # The launch's own log file is opened before it starts.
            earlier = [
                event for event in earlier if not (isinstance(event, Write) and self._is_log(event, call))
            ]
            if work := needed_work(earlier, call):
                return work
        return None

    def _is_log(self, write: Write, call: Call) -> bool:
        return write.line == call.line and not write.path.endswith((".json", ".yaml", ".yml", ".conf"))

    def has_open_lists(self) -> bool:
        unknowns = self._context.unknowns
        return any(not u.is_one_word for _, call in self._launches for u in unknowns.within(_texts(call)))

    def notes(self) -> list[str]:
        context = self._context
        notes = [redact_text(MARK.sub(self._spelled, note)) for note in context.notes]
        for event in context.events:
            if isinstance(event, Call) and re.match(r"--\w|\s+$", event.argv[0]) and event.line is not None:
                notes.append(
                    f"Line {event.line + 1} is not part of the command above it: a comment, or a space after "
                    "a backslash, ends that command. Bash leaves these arguments out, and so does the config."
                )
        if self.has_open_lists():
            notes.append(
                "An input stands for a list of arguments, but passes as one. Give its value with --set."
            )
        used = context.names_read | context.unknowns.answered | set(context.argument_names.values())
        for name, value in context.setting.values.items():
            final = context.state.variables.get(name)
            if (
                name in used
                and final
                and not final.from_caller
                and is_known(str(final.value))
                and final.value != value
            ):
                notes.append(f"The script sets {name} itself, which overrides the value given for it.")
        return notes

    def _spelled(self, mark: re.Match[str]) -> str:
        return "$" + self.entries.name_of(self._context.unknowns[mark[0]])

    def _env(self, call: Call) -> dict[str, str | None]:
        context = self._context
        env: dict[str, str | None] = {}
        for name, variable in call.variables.items():
            value = variable.value
            if value is None and variable.from_caller:
                env[name] = None
            if not isinstance(value, str) or not variable.exported:
                continue
            is_passed_on = MARK.fullmatch(value) and context.unknowns[value] in (
                Unknown("missing", name),
                Unknown("inherited", name),
            )
            is_used_up = (
                value == context.setting.values.get(name) and name in context.names_read | self._answered()
            )
            if not is_passed_on and (
                not is_used_up or _READ_BY_LIBRARIES.match(name) or name in context.exports
            ):
                env[name] = value
        return env

    def _answered(self) -> set[str]:
        return self._context.unknowns.answered | set(self._context.argument_names.values())

    def _name(self, call: Call) -> str:
        words = [word for word in call.argv if word.endswith(".py") and is_known(word)] or call.argv
        flags = [word for before, word in zip(call.argv, call.argv[1:], strict=False) if before == "--module"]
        program = MARK.sub("", os.path.basename((flags or words)[0])).replace("${", "{") or "launch"
        choices = self._context.setting.choices
        cases = [f"{'if' if side else 'unless'} {choice.source[:40]}" for choice, side in choices.items()]
        cases = (
            cases[-1:]
            if all(case.startswith("unless") for case in cases[:-1])
            and cases[-1:]
            and cases[-1].startswith("if")
            else cases
        )
        suffix = redact_text(MARK.sub("", f" ({', '.join(cases)})")).replace("${", "{") if cases else ""
        return (f"{self._label}: " if self._label else "") + program + suffix

    def _config(self, call: Call) -> DebugConfig:
        launcher, env = launchers.recognise(call.argv), self._env(call)
        config = None
        if launcher and launcher.kind == "deepspeed" and not launcher.is_wrapped:
            config = self._explicit(call, launcher.start, env)
        config = config or self.entries.command(self._name(call), call.argv, call.cwd, env)
        named = launchers.named_ds_config(call.argv)
        path = os.path.normpath(os.path.join(call.cwd, named)) if named else None
        return replace(config, line=call.line, ds_config=Path(path) if path and is_known(path) else None)

    def _explicit(self, call: Call, start: int, env: Mapping[str, str | None]) -> DebugConfig | None:
        """None where only the whole command says it right."""
        entries = self.entries
        try:
            line = launchers.split_deepspeed(call.argv[start:])
        except UserError as error:
            entries.notes.append(
                f"Line {(call.line or 0) + 1} stays a plain command: {redact_text(str(error))}"
            )
            return None
        entries.notes += launchers.pitfalls(line, env)
        # An unknown word before the program may be the launcher's flags as well as the program.
        is_ambiguous = MARK.fullmatch(line.script) and any(
            word.endswith(".py") for word in line.script_args[:8]
        )
        request = line.request
        if (
            is_ambiguous
            or request.autotuning
            or request.no_python
            or editor_would_expand([*call.argv, *env.values()])
        ):
            return None
        target = {"module": line.script} if request.module else {"program": _located(line.script, call.cwd)}
        keys = {
            **target,
            "launcherArgs": entries.hidden(launchers.without_module_flag(line.launcher_args)),
            "args": entries.hidden(line.script_args),
        }
        python = launchers.environment_python(call.argv[start - 1]) or launchers.environment_python(
            call.argv[0]
        )
        python = python and _located(python, call.cwd)
        body = entries.entry(self._name(call), keys, call.cwd, entries.hidden_env(env), python)
        return DebugConfig(body, ranks=launchers.rank_count(body))

    def script_config(self, path: Path, text: str) -> DebugConfig:
        context, setting = self._context, self._context.setting
        wanted = context.unknowns.roots(text for _, call in self._launches for text in _texts(call))
        passed_on = {name for _, call in self._launches for name in call.variables} - {
            name for _, call in self._launches for name in self._env(call)
        }
        in_argv = context.unknowns.roots(word for _, call in self._launches for word in call.argv)
        names = [name for name in wanted if name in in_argv or name not in passed_on]
        names += sorted(name for name in setting.required if re.fullmatch(r"\w+", name))
        marks = {name: context.unknowns.mark(Unknown("missing", name)) for name in names}
        numbers = {int(name): mark for name, mark in marks.items() if name.isdigit()} | dict(
            setting.arguments
        )
        for number, name in context.argument_names.items():
            if number in setting.arguments and credentials.is_secret(name, numbers[number]):
                numbers[number] = self.entries.secret(name)
        arguments = [numbers.get(number, "") for number in range(1, max(numbers, default=0) + 1)]
        env = {name: mark for name, mark in marks.items() if not name.isdigit()}
        as_arguments = {
            *context.argument_names.values(),
            *(f"{start}{n}" for n in numbers for start in ("", "ARG")),
        }
        env.update((name, value) for name, value in setting.values.items() if name not in as_arguments)
        for name in sorted(context.unknowns.answered):
            self.entries.notes.append(
                f"The whole script works {name} out by itself, whatever value it is given."
            )
        shell = "zsh" if re.match(r"\ufeff?#!.*\bzsh\b", text) else "bash"
        config = self.entries.command(
            f"{self._label} (whole script)", [shell, str(path), *arguments], setting.cwd, env
        )
        only = self._config(self._launches[0][1]) if len(self._launches) == 1 else None
        return replace(config, ranks=only.ranks, ds_config=only.ds_config) if only else config


def _located(program: str, cwd: str) -> str:
    return os.path.normpath(os.path.join(cwd, program)) if is_known(cwd + program) else program
