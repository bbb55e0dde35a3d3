"""`Coordinator`: requests to save, stop or pause, and the ranks' agreement on them."""

import enum
import time
from collections.abc import Callable
from typing import NamedTuple

from onward.backends.protocol import Array
from onward.checkpoints.retention import Lifetime
from onward.checkpoints.writer import CheckpointWriter
from onward.dist import world
from onward.dist.collectives import Exchange
from onward.dist.shared_store import SharedStore
from onward.dist.signals import Signals
from onward.dist.sync_points import SyncPoints
from onward.errors import OnwardError
from onward.metrics.entries import Entry
from onward.run.attempt import Attempt
from onward.run.context import Context
from onward.run.sync_schedule import SyncSchedule
from onward.run.timekeeper import Usage
from onward.rundir.finding import Finding


class Requests(NamedTuple):
    """What a rank asks of the next sync point. `stop` and `pause` hold their reasons."""

    save: Lifetime = Lifetime.NO_SAVE
    stop: str | None = None
    pause: str | None = None


class Report(NamedTuple):
    """What a rank's checks have to tell since the last sync point."""

    digests: Array
    findings: list[Finding]
    backward_passes: int  # A digest of those that the script has made itself.


class Decision(NamedTuple):
    """What all ranks know after a sync point. It is the same on each."""

    step: int
    entries: list[list[Entry]]  # What each rank has logged since the last sync point.
    reports: list[Report]
    usages: list[Usage]
    save: Lifetime
    stop: str | None
    pause: str | None
    ends_loop: bool


class _Message(NamedTuple):
    entries: list[Entry]
    report: Report
    usage: Usage
    requests: Requests
    step: int
    next_sync: int
    has_left: bool  # Whether the script on this rank has left the loop.


class Place(enum.Enum):
    """Where the script is when a step ends, which decides the requests that can be met."""

    BETWEEN_STEPS = "All can."
    IN_EPOCH = "A stop waits for the end of the epoch."
    IN_UNSAVED_EPOCH = "All wait, since a resume could not begin the epoch again."


_NO_REQUESTS = Requests()


class Coordinator:
    """It decides, and writes no file. `Committer` carries its decisions out."""

    def __init__(
        self,
        context: Context,
        attempt: Attempt,
        writer: CheckpointWriter,
        signals: Signals,
        store: SharedStore | None,
        started: float,
        report: Callable[[], Report],
        usage: Callable[[], Usage],
    ) -> None:
        self._report, self._usage = report, usage
        self._context, self._position = context, context.position
        self._attempt, self._writer, self._signals = attempt, writer, signals
        self._schedule = SyncSchedule(context.settings, started)
        self._sync_points = SyncPoints(store, world.rank(), world.world_size())
        self._exchange = Exchange()
        self._requests = _NO_REQUESTS
        self._waiting = _NO_REQUESTS  # Agreed by all ranks, and not met yet.
        self._place = Place.BETWEEN_STEPS
        self._evaluated_step: int | None = None

    @property
    def requests(self) -> Requests:
        """This rank's requests that no sync point has taken yet."""
        return self._requests

    @property
    def waiting(self) -> Requests:
        """The requests that wait for the end of the epoch. They are the same on all ranks."""
        return self._waiting

    def note_place(self, place: Place) -> None:
        self._place = place

    def sync_after_this_step(self) -> None:
        """All ranks must call."""
        self._schedule.bring_forward()

    def request_save(self, lifetime: Lifetime | None = None) -> None:
        """By default, the checkpoint lasts as long as a timed one."""
        lifetime = self._schedule.usual_lifetime if lifetime is None else lifetime
        self._requests = self._requests._replace(save=max(lifetime, self._requests.save))

    def request_stop(self, reason: str) -> None:
        self._requests = self._requests._replace(stop=reason)

    def drop_requests(self) -> None:
        self._requests = _NO_REQUESTS

    def note_evaluation(self) -> None:
        """The current step has had an evaluation. All ranks must call."""
        self._evaluated_step = self._position.current_step()

    def note_save(self, stall: float) -> None:
        self._schedule.saved(stall)

    def before_loop(self) -> Decision:
        """The sync point before a loop's first step. The loop may already end or pause here."""
        self._sync_points.begin_loop(self._position.step)
        self._schedule.synced(self._position.step)
        return self._sync(self._position.step)

    def begin_timing(self) -> None:
        self._schedule.begin_timing()

    def after_step(self) -> Decision | None:
        """Sync if that is due. After most steps, this asks nothing of other ranks or the disk."""
        schedule, step, rule = self._schedule, self._position.step, self._writer.rule
        now = schedule.step_finished()
        wanted = now >= schedule.next_poll and self._poll(now)
        if self._signals.received:
            self._request_pause(self._signals.received)
        wanted = wanted or self._requests is not _NO_REQUESTS
        scheduled = step >= schedule.next_sync
        if rule is not None:  # If this step has the best score, it must be saved before the next.
            scheduled = scheduled or self._evaluated_step == step
            wanted = wanted or self._context.entries.has(rule.name)
        if not self._sync_points.is_due(step, scheduled, wanted):
            return None
        if world.is_main():
            schedule.note_write(self._writer.last_write)
            self.request_save(
                schedule.save_due(step, time.monotonic(), is_writing=self._writer.is_busy)
            )
        return self._sync(step)

    def after_break(self, index: int) -> Decision:
        """The script has left the loop in the step with this index."""
        if not self._sync_points.is_due(index + 1, scheduled=False, wanted=True):
            raise self._left_alone()
        return self._sync(index + 1, has_left=True)

    def _poll(self, now: float) -> bool:
        """Look for the reasons to pause that take time to check. Return whether a sync is late."""
        self._schedule.polled(now)
        self._writer.raise_if_failed()
        if self._schedule.is_out_of_time(now, self._writer.longest_write):
            self._request_pause("the time limit")
        elif self._attempt.is_asked_to_stop():
            self._request_pause("`onward stop`")
        return self._schedule.is_overdue(now, is_writing=self._writer.is_busy) and world.is_main()

    def _request_pause(self, reason: str) -> None:
        self._requests = self._requests._replace(pause=self._requests.pause or reason)

    def _sync(self, sync_point: int, *, has_left: bool = False) -> Decision:
        """The one collective of a sync point. It carries the logged values and the requests."""
        step, total = self._position.step, self._position.plan.total
        requests, self._requests = self._requests, _NO_REQUESTS
        proposal = self._schedule.propose(step, total)
        news = self._context.entries.drain(), self._report(), self._usage()
        messages = self._exchange(_Message(*news, requests, step, proposal, has_left))
        self._sync_points.passed(sync_point)
        if len({message.has_left for message in messages}) > 1:
            raise self._left_alone()
        # The step of a `break` counts as finished if any rank did something in it.
        step = max(message.step for message in messages)
        self._schedule.synced(step, messages[0].next_sync)
        asked = [self._waiting, *(message.requests for message in messages)]
        stop = next((each.stop for each in asked if each.stop), None)
        pause = next((each.pause for each in asked if each.pause), None)
        if (stop_at := self._context.settings.stop_at) is not None and step >= stop_at:
            pause = pause or f"`stop_at` is {stop_at}"
        agreed, self._waiting = (
            Requests(max(each.save for each in asked), stop, pause),
            _NO_REQUESTS,
        )
        if self._place is Place.IN_UNSAVED_EPOCH or (self._place is Place.IN_EPOCH and stop):
            agreed, self._waiting = _NO_REQUESTS, agreed
        return Decision(
            step=step,
            entries=[message.entries for message in messages],
            reports=[message.report for message in messages],
            usages=[message.usage for message in messages],
            save=agreed.save,
            stop=agreed.stop,
            pause=agreed.pause,
            ends_loop=bool(agreed.stop or has_left or step >= total),
        )

    def _left_alone(self) -> OnwardError:
        return OnwardError(
            f"Some ranks left the loop at step {self._position.step}, and others went on. `break` "
            "on all of them or on none. To end the loop from one rank, call `run.stop(reason)`."
        )

    def close(self) -> None:
        self._sync_points.close()
