"""`Parts`: the owners of an open run's state, for the code that has to ask several of them."""

import dataclasses

from onward.checkpoints.tracked_state import TrackedState
from onward.checkpoints.writer import CheckpointWriter
from onward.dist.signals import Signals
from onward.metrics.services import Services
from onward.run.attempt import Attempt
from onward.run.checks.checker import Checker
from onward.run.checks.untracked_state import UntrackedState
from onward.run.committer import Committer
from onward.run.context import Context
from onward.run.coordinator import Coordinator
from onward.run.loader_states import LoaderStates
from onward.run.meshing import Meshing
from onward.run.probe import Probe
from onward.run.reporter import Reporter
from onward.run.resume import Resume
from onward.run.streams import Streams
from onward.run.timekeeper import Timekeeper


@dataclasses.dataclass(frozen=True)
class Parts:
    """Each part is given only parts that stand above it here, so none refers back to another."""

    attempt: Attempt
    signals: Signals
    tracked: TrackedState
    writer: CheckpointWriter
    context: Context
    meshing: Meshing
    resume: Resume
    streams: Streams
    loader_states: LoaderStates
    reporter: Reporter
    untracked: UntrackedState
    checker: Checker
    timekeeper: Timekeeper
    services: Services
    coordinator: Coordinator
    committer: Committer
    probe: Probe | None
