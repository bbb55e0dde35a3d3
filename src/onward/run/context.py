"""What the steps and the evaluations of a run share."""

import dataclasses
from typing import Any

from onward.backends.protocol import Backend
from onward.config.settings import Settings
from onward.dist.replicas import Replicas
from onward.dist.seeding import Seeder
from onward.dist.watchdog import Watchdog
from onward.metrics.log import MetricLog


@dataclasses.dataclass
class Context:
    settings: Settings
    exact: bool
    backend: Backend | None
    device: Any
    accelerator: Any  # The device, or None if batches stay on the host.
    seed: Seeder
    log: MetricLog
    replicas: Replicas | None  # None without a framework.
    watch: Watchdog

    @property
    def models(self) -> list[Any]:
        return self.replicas.models if self.replicas else []

    @property
    def in_lockstep(self) -> bool:
        """Whether all ranks must run their models equally often."""
        return bool(self.replicas and self.replicas.any_sharded)
