"""Which of the program's libraries we watch, and for what."""

from functools import partial

from dsdebug.rank import deepspeed_api, torch_api
from dsdebug.rank.agent import Agent
from dsdebug.rank.imports import after_import


def watch_libraries(agent: Agent) -> None:
    groups = agent.progress.groups
    meetings = partial(groups.watch_meetings, before=agent.before_rendezvous, after=agent.after_rendezvous)
    shared_memory = partial(
        deepspeed_api.watch_shared_memory_reduce, ledger=agent.progress.ledger, channel_of=groups.channel_of
    )
    loaders = partial(torch_api.outlast_pauses, patience_mark=agent.progress.patience_mark)
    after_import(torch_api.C10D, "watching collectives", groups.watch_collectives)
    after_import(torch_api.C10D, "lifting process groups' timeouts", meetings)
    after_import(torch_api.DATA_LOADER, "lifting DataLoader timeouts", loaders)
    after_import(deepspeed_api.TORCH_BACKEND, "watching inference_all_reduce", shared_memory)
    after_import(deepspeed_api.ENGINE, "showing the engine's state", deepspeed_api.watch_engines)
