"""Tells the size of each model as its engine is made, since a rank that is killed cannot be asked."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

from dsdebug.job.protocol import Json

_MEMORY_KEYS = ("bf16", "bfloat16", "fp16", "zero_optimization")


def announce_models(tell: Callable[[Json], None], module: Any) -> None:
    original = module.DeepSpeedEngine.__init__

    @functools.wraps(original)
    def init(self: Any, *args: Any, **kwargs: Any) -> None:
        # Before, since memory often runs out while the engine is being built.
        with contextlib.suppress(AttributeError, KeyError, TypeError):
            tell(_describe(kwargs["model"], kwargs["config_class"]._param_dict))
        original(self, *args, **kwargs)

    module.DeepSpeedEngine.__init__ = init


def _describe(model: Any, config: Json) -> Json:
    sizes = [(getattr(one, "ds_numel", one.numel()), one.requires_grad) for one in model.parameters()]
    return {
        "parameters": sum(size for size, _ in sizes),
        "trained": sum(size for size, is_trained in sizes if is_trained),
        "config": {key: config[key] for key in _MEMORY_KEYS if key in config},
    }
