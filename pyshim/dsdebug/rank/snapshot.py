"""What a rank says of itself. Nothing here runs on the program's threads' behalf, or changes them."""

import contextlib
import os
import sys

from dsdebug.job.protocol import Json
from dsdebug.rank import deepspeed_api, stacks
from dsdebug.rank.progress import Progress


def _number(*names: str) -> int | None:
    values = (os.environ.get(name, "") for name in names)
    return next((int(value) for value in values if value.isdecimal()), None)


def local_rank() -> int | None:
    return _number("LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "SLURM_LOCALID")


def rank_facts() -> Json:
    address, port = os.environ.get("MASTER_ADDR"), os.environ.get("MASTER_PORT")
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
    local = local_rank() or 0
    has_gpus = os.path.exists("/dev/nvidiactl") or os.path.exists("/dev/kfd")
    device = visible[local] if local < len(visible) and visible[local] else str(local)
    return {
        "rank": _number("RANK"),
        "world": _number("WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS"),
        "device": f"GPU {device}" if has_gpus else "CPU",
        "rendezvous": f"{address}:{port}" if address and port else None,
    }


def _device_memory() -> int | None:
    cuda = sys.modules.get("torch.cuda")
    with contextlib.suppress(AttributeError, RuntimeError):  # It may be half imported.
        if cuda and cuda.is_initialized():
            return sum(cuda.memory_allocated(device) for device in range(cuda.device_count()))
    return None


def pulse(progress: Progress) -> Json:
    return {
        **progress.describe(),
        "place": stacks.user_place(stacks.main_frame()),
        "step": deepspeed_api.training_step(),
        "device_memory": _device_memory(),
    }


def full(progress: Progress) -> Json:
    return {
        **pulse(progress),
        "stack": stacks.stack_of(stacks.main_frame()),
        "threads": stacks.other_threads(),
    }


def at_death() -> Json:
    with contextlib.suppress(Exception):  # A half-built engine must not hide the program's own error.
        return {"engine": deepspeed_api.engine_facts()}
    return {}
