"""Keep your training loop. Kill it anywhere, run the same command, and get the same bits.

Importing this package imports no library. Each name is loaded when it is first used.
"""

import importlib

from onward.version import __version__ as __version__

_HOMES = {
    "errors": ["OnwardError", "ConfigError", "CheckpointError"],
    "config.frozen": ["Config"],
    "config.load": ["load_config", "merge", "fill"],
    "config.arguments": ["parse_args"],
    "config.build": ["build"],
    "schedules": ["warmup_cosine"],
    "logs.setup": ["setup_logging"],
    "metrics.meter": ["Meter"],
    "metrics.log": ["MetricLog"],
    "metrics.accuracy": ["accuracy"],
    "data.pad": ["pad", "Padded"],
    "data.loader": ["Loader"],
    "data.mix": ["Mix"],
    "data.shards.dataset": ["Shards"],
    "data.cycle": ["cycle"],
    "optim": ["set_lr", "decay_groups", "orthogonal_"],
    "checkpoints.save_load": ["save", "load"],
    "run.start": ["start"],
    "run.run": ["Run"],
    "run.step": ["Step"],
    "rundir.stored_run": ["open_run"],
}
_MODULES = ["dist", "schedules"]

TYPE_CHECKING = False  # Type checkers take this for true, and `typing` is slow to import.
if TYPE_CHECKING:
    from onward import dist as dist
    from onward import schedules as schedules
    from onward.checkpoints.save_load import load as load
    from onward.checkpoints.save_load import save as save
    from onward.config.arguments import parse_args as parse_args
    from onward.config.build import build as build
    from onward.config.frozen import Config as Config
    from onward.config.load import fill as fill
    from onward.config.load import load_config as load_config
    from onward.config.load import merge as merge
    from onward.data.cycle import cycle as cycle
    from onward.data.loader import Loader as Loader
    from onward.data.mix import Mix as Mix
    from onward.data.pad import Padded as Padded
    from onward.data.pad import pad as pad
    from onward.data.shards.dataset import Shards as Shards
    from onward.errors import CheckpointError as CheckpointError
    from onward.errors import ConfigError as ConfigError
    from onward.errors import OnwardError as OnwardError
    from onward.logs.setup import setup_logging as setup_logging
    from onward.metrics.accuracy import accuracy as accuracy
    from onward.metrics.log import MetricLog as MetricLog
    from onward.metrics.meter import Meter as Meter
    from onward.optim import decay_groups as decay_groups
    from onward.optim import orthogonal_ as orthogonal_
    from onward.optim import set_lr as set_lr
    from onward.run.run import Run as Run
    from onward.run.start import start as start
    from onward.run.step import Step as Step
    from onward.rundir.stored_run import open_run as open_run
    from onward.schedules import warmup_cosine as warmup_cosine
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
