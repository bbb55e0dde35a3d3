"""What the loops, the steps and the evaluations of a run all use."""

import dataclasses
from collections.abc import Callable
from typing import Any

from onward.backends.protocol import Backend
from onward.config.settings import Settings
from onward.dist.plain_backward import PlainBackward
from onward.dist.replicas import Replicas
from onward.dist.seeding import ScriptsSeed, Seeder
from onward.dist.watchdog import Watchdog
from onward.metrics.entries import EntryBuffer
from onward.run.checks.digests import Recorder
from onward.run.checks.findings import Findings
from onward.run.position import Position
from onward.run.stopwatch import Stopwatch


@dataclasses.dataclass(frozen=True)
class Context:
    settings: Settings
    exact: bool
    backend: Backend | None  # None if the script has imported no framework.
    replicas: Replicas | None  # Likewise.
    device: Any
    accelerator: Any  # The device, or None if batches stay on the host.
    seeder: Seeder
    scrub: Callable[[str], str]  # Hides the run's secrets in a text.
    position: Position
    entries: EntryBuffer
    watchdog: Watchdog
    findings: Findings
    recorder: Recorder
    plain_backward: PlainBackward | None  # None on a single rank, and without a framework.
    scripts_seed: ScriptsSeed
    stopwatch: Stopwatch

    def seed_outside_loop(self, moment: str) -> None:
        self.scripts_seed.look()
        self.seeder(moment)
        self.scripts_seed.pass_over()

    @property
    def parallel_models(self) -> list[Any]:
        return self.replicas.models if self.replicas else []

    @property
    def in_lockstep(self) -> bool:
        """Whether all ranks must run their models equally often, as sharded models need."""
        return bool(self.replicas and self.replicas.any_sharded)
