"""The optimizer and the scheduler. DeepSpeed's parser lets anything through here; the engine fails later."""

from collections.abc import Iterable, Iterator
from typing import Any

from dsdebug.configs.dsconfig import knowledge
from dsdebug.configs.dsconfig.issue import (
    AUTO,
    Fix,
    Issue,
    Move,
    Remove,
    Set,
    dotted,
    nearest,
    shown,
    value_at,
)
from dsdebug.configs.dsconfig.schema import Schema

_OPTIMIZER_TYPE = ("optimizer", "type")
_SCHEDULER_TYPE = ("scheduler", "type")
_SCHEDULER_PARAMS = ("scheduler", "params")
_ALLOW_UNTESTED = "zero_allow_untested_optimizer"


def optimizer_names(schema: Schema) -> list[str]:
    spellings = {name.lower(): name for name in knowledge.OPTIMIZER_SPELLINGS}
    own = [spellings.get(name, name) for name in schema.optimizers]
    return own + [name for name in schema.torch_optimizers if name not in (*own, "Optimizer")]


def optimizer_issues(config: dict[str, Any], schema: Schema) -> Iterator[Issue]:
    name = value_at(config, _OPTIMIZER_TYPE)
    if not isinstance(name, str) or name == AUTO or name.lower() in schema.optimizers:
        return
    if name.lower() in knowledge.REMOVED_OPTIMIZERS:
        summary = f"The optimizer {name} has been removed from DeepSpeed {schema.version}."
        yield Issue("config-fails-later", "warning", _OPTIMIZER_TYPE, summary, on_value=True)
    elif name not in schema.torch_optimizers:
        yield _unknown_type(_OPTIMIZER_TYPE, name, optimizer_names(schema))
    elif value_at(config, ("zero_optimization", "stage")) in (1, 2, 3) and not config.get(_ALLOW_UNTESTED):
        summary = f"ZeRO refuses the optimizer {name} unless {_ALLOW_UNTESTED} is true."
        fix = Set((_ALLOW_UNTESTED,), True)
        yield Issue("config-fails-later", "warning", _OPTIMIZER_TYPE, summary, (fix,), on_value=True)


def scheduler_issues(config: dict[str, Any], schema: Schema) -> Iterator[Issue]:
    name = value_at(config, _SCHEDULER_TYPE)
    if not isinstance(name, str) or name == AUTO or name in schema.torch_schedulers:
        return
    if name not in schema.schedulers:
        yield _unknown_type(_SCHEDULER_TYPE, name, [*schema.schedulers, *schema.torch_schedulers])
        return
    parameters, given = schema.schedulers[name], value_at(config, _SCHEDULER_PARAMS) or {}
    if not isinstance(given, dict):
        return
    missing = [key for key, required in parameters.items() if required and key not in given]
    for key in (key for key in given if key not in parameters):
        path, meant = (*_SCHEDULER_PARAMS, key), nearest(key, parameters.keys() - given.keys())
        fixes: list[Fix] = [Move(path, (*_SCHEDULER_PARAMS, meant))] if meant else []
        missing = [required for required in missing if required != meant]
        summary = f"{name} takes no {dotted((key,))}." + (f" Did you mean {meant}?" if meant else "")
        yield Issue("config-fails-later", "warning", path, summary, (*fixes, Remove(path)))
    if missing:
        summary = f"{name} needs {' and '.join(missing)} in scheduler.params."
        yield Issue("config-fails-later", "warning", _SCHEDULER_TYPE, summary, on_value=True)


def _unknown_type(path: tuple[str, str], name: str, known: Iterable[str]) -> Issue:
    meant = nearest(name, known, 0.6)
    summary = f"Neither DeepSpeed nor torch has the {path[0]} {shown(name)}."
    if meant:
        summary += f" Did you mean {meant}?"
    fixes = (Set(path, meant),) if meant else ()
    return Issue("config-fails-later", "warning", path, summary, fixes, on_value=True)
