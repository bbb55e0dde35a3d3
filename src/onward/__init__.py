"""Keep your training loop. Kill it anywhere, run the same command, and get the same bits.

Importing this package imports no library. Each name is loaded when it is first used.
"""

import importlib

from onward.ground.version import __version__ as __version__

_HOMES = {
    "ground.errors": ["OnwardError", "ConfigError", "CheckpointError"],
    "ground.config.frozen": ["Config"],
    "ground.config.load": ["load_config", "merge", "fill"],
    "ground.config.arguments": ["parse_args"],
    "ground.config.build": ["build"],
    "ground.schedules": ["warmup_cosine"],
    "ranks.logs": ["setup_logging"],
    "parts.metrics.meter": ["Meter"],
    "parts.metrics.log": ["MetricLog"],
    "parts.metrics.accuracy": ["accuracy"],
    "parts.data.pad": ["pad", "Padded"],
    "parts.data.loader": ["Loader"],
    "parts.data.orders": ["Mix"],
    "parts.data.cycle": ["cycle"],
    "parts.optim": ["set_lr", "decay_groups", "orthogonal_"],
    "parts.checkpoints.single": ["save", "load"],
    "run.start": ["start"],
    "run.run": ["Run"],
    "run.step": ["Step"],
    "run.stored": ["open_run"],
}
_MODULES = ["dist", "schedules"]

TYPE_CHECKING = False  # Type checkers take this for true, and `typing` is slow to import.
if TYPE_CHECKING:
    from onward import dist as dist
    from onward import schedules as schedules
    from onward.ground.config.arguments import parse_args as parse_args
    from onward.ground.config.build import build as build
    from onward.ground.config.frozen import Config as Config
    from onward.ground.config.load import fill as fill
    from onward.ground.config.load import load_config as load_config
    from onward.ground.config.load import merge as merge
    from onward.ground.errors import CheckpointError as CheckpointError
    from onward.ground.errors import ConfigError as ConfigError
    from onward.ground.errors import OnwardError as OnwardError
    from onward.ground.schedules import warmup_cosine as warmup_cosine
    from onward.parts.checkpoints.single import load as load
    from onward.parts.checkpoints.single import save as save
    from onward.parts.data.cycle import cycle as cycle
    from onward.parts.data.loader import Loader as Loader
    from onward.parts.data.orders import Mix as Mix
    from onward.parts.data.pad import Padded as Padded
    from onward.parts.data.pad import pad as pad
    from onward.parts.metrics.accuracy import accuracy as accuracy
    from onward.parts.metrics.log import MetricLog as MetricLog
    from onward.parts.metrics.meter import Meter as Meter
    from onward.parts.optim import decay_groups as decay_groups
    from onward.parts.optim import orthogonal_ as orthogonal_
    from onward.parts.optim import set_lr as set_lr
    from onward.ranks.logs import setup_logging as setup_logging
    from onward.run.run import Run as Run
    from onward.run.start import start as start
    from onward.run.step import Step as Step
    from onward.run.stored import open_run as open_run
else:
    __all__ = [*_MODULES, *(name for names in _HOMES.values() for name in names)]

    def __getattr__(name):
        if name in _MODULES:
            return importlib.import_module(f"onward.{name}")
        for home, names in _HOMES.items():
            if name in names:
                globals()[name] = getattr(importlib.import_module(f"onward.{home}"), name)
                return globals()[name]
        raise AttributeError(f"module 'onward' has no attribute {name!r}", name=name)

    def __dir__():
        return __all__
