"""Follows a process into its children: DataLoader workers, other workers, and ranks of `mp.spawn`."""

import functools
import os
from typing import Any

from dsdebug.rank.agent import Agent
from dsdebug.rank.imports import after_import
from dsdebug.rank.torch_api import processes


def watch_children(agent: Agent) -> None:
    os.register_at_fork(after_in_child=agent.forget_parent)
    after_import("multiprocessing.process", "debugging workers", functools.partial(_follow, agent))


def _follow(agent: Agent, module: Any) -> None:
    original = module.BaseProcess._bootstrap

    @functools.wraps(original)
    def bootstrap(process: Any, *args: Any, **kwargs: Any) -> Any:
        target = getattr(process, "_target", None)
        arguments: tuple[Any, ...] = getattr(process, "_args", ())
        if processes.is_spawned_rank(target):
            process._args = (_reporting(agent, arguments[0]), *arguments[1:])
            agent.join_as_rank(arguments[1])
        else:
            number = processes.loader_worker_id(target, arguments)
            agent.join_as_worker(process.name if number is None else f"worker {number}")
        del target, arguments
        return original(process, *args, **kwargs)

    module.BaseProcess._bootstrap = bootstrap


def _reporting(agent: Agent, function: Any) -> Any:
    """torch catches a spawned rank's exception and sends it to the parent, so no hook would see it."""

    def run(*args: Any) -> Any:
        try:
            return function(*args)
        except Exception as error:
            agent.on_uncaught(error)
            raise

    return run
