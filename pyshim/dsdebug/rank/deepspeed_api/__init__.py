"""All that we use of DeepSpeed's internals. Each module comes from the program's own import."""

from dsdebug.rank.deepspeed_api.engines import (
    ENGINE,
    TORCH_BACKEND,
    training_step,
    watch_engines,
    watch_shared_memory_reduce,
)

__all__ = [
    "ENGINE",
    "TORCH_BACKEND",
    "training_step",
    "watch_engines",
    "watch_shared_memory_reduce",
]
