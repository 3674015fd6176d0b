"""Which of the program's libraries we watch, and for what."""

from functools import partial

from dsdebug.rank import deepspeed_api
from dsdebug.rank.agent import Agent
from dsdebug.rank.imports import after_import
from dsdebug.rank.torch_api import autograd, groups, processes
from dsdebug.rank.values import patches


def watch_libraries(agent: Agent) -> None:
    watched = agent.progress.groups
    meetings = partial(watched.watch_meetings, before=agent.before_rendezvous, after=agent.after_rendezvous)
    shared_memory = partial(
        deepspeed_api.watch_shared_memory_reduce, ledger=agent.progress.ledger, channel_of=watched.channel_of
    )
    loaders = partial(processes.outlast_pauses, patience_mark=agent.progress.patience_mark)
    after_import(groups.C10D, "watching collectives", watched.watch_collectives)
    after_import(groups.C10D, "lifting process groups' timeouts", meetings)
    after_import(processes.DATA_LOADER, "lifting DataLoader timeouts", loaders)
    after_import(deepspeed_api.TORCH_BACKEND, "watching inference_all_reduce", shared_memory)
    after_import(deepspeed_api.ENGINE, "showing the engine's state", deepspeed_api.watch_engines)
    after_import(deepspeed_api.ENGINE, "stopping on NaN", patches.on_import)
    after_import(autograd.AUTOGRAD, "watching backward passes", patches.on_import)
