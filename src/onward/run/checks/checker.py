"""`Checker`: when each check runs, and when a finding stops the run.

The checks run after each of a loop's first steps and at each save. They raise only in an attempt's
first steps, and then after any save that is due. Later findings wait for the next resume.
"""

import itertools
import time
from collections.abc import Iterable
from typing import Any

from onward import backends
from onward.checkpoints.checkpoint import Checkpoint
from onward.checkpoints.kinds import weights_of
from onward.checkpoints.manifest import ForChecks
from onward.checkpoints.tracked_state import TrackedState
from onward.dist import collectives, mesh, world
from onward.dist.tally import UNEQUAL
from onward.errors import OnwardError, listed
from onward.run.attempt import Attempt
from onward.run.checks import counters, digests, parallel, ranks, sampling
from onward.run.checks.dataset import DatasetCheck
from onward.run.checks.digests import BATCH, STEP
from onward.run.checks.fit import Fit
from onward.run.checks.resume_checks import ResumeChecks
from onward.run.checks.step_watch import StepWatch
from onward.run.checks.survey import Survey
from onward.run.checks.untracked_state import UntrackedState
from onward.run.context import Context
from onward.run.coordinator import Decision, Report
from onward.run.feed import Feed

FIRST_STEPS = 3

_SAMPLED_WEIGHTS = 32
_SHARE_OF_TIME = 1 / 500  # The most that the checks at sync points may take.


class Checker:
    """All ranks must call each method."""

    def __init__(
        self,
        context: Context,
        attempt: Attempt,
        tracked: TrackedState,
        untracked: UntrackedState,
        resume_checks: ResumeChecks,
        may_stop: bool,
        steps_with_weights: Iterable[int],
    ) -> None:
        self._context, self._position, self._findings = context, context.position, context.findings
        self._attempt, self._tracked, self._untracked = attempt, tracked, untracked
        self._resume_checks, self._fit = resume_checks, Fit(tracked, context.findings)
        self._counters = counters.Counters(context.findings)
        self._steps_that_may_stop = FIRST_STEPS if may_stop else 0
        self._refusal: OnwardError | None = None
        self._saved: ForChecks | None = None  # Of the checkpoint that the attempt resumed from.
        self._feed: Feed | None = None  # Of the current loop, as is the next.
        self._dataset: DatasetCheck | None = None
        self._watch: StepWatch | None = None  # Of the current step, if it is one of the first.
        self._loop_start = 0  # The step.
        self._is_checked = True  # Whether the script has taken no step since the checks last ran.
        self._same_gradients = 0  # In how many of the loop's first steps.
        self._gathers = self._has_had_losses = False
        self._weights_wanted = set(steps_with_weights)
        self._next_weights_at = 0.0
        self._fit_was_seen: int | None = None  # At the sync point after this step.

    def before_restore(self, feed: Feed, checkpoint: Checkpoint | None) -> None:
        """A loop is planned. Reading a batch again comes first, as that may disturb the state."""
        self.use_feed(feed)
        assert self._dataset is not None
        self._resume_checks.begin_loop(feed)
        if checkpoint is not None:
            self._saved = checkpoint.manifest.checks
            self._resume_checks.open(checkpoint, feed, self._dataset)
            self._weights_wanted |= set(self._resume_checks.steps_with_weights)
            if not feed.is_stream:
                self._resume_checks.reload(feed)

    def use_feed(self, feed: Feed) -> None:
        """The steps come from this feed from now on. Within epochs, each pass has its own."""
        self._feed, self._dataset = feed, DatasetCheck(feed, self._findings)

    def begin_first_pass(self, checkpoint: Checkpoint | None) -> None:
        """The attempt's first pass in `run.epochs` begins, or goes on from the `checkpoint`."""
        names = self._counters.begin_first_pass(self._untracked.survey())
        if checkpoint is not None and (saved := checkpoint.manifest.checks) is not None:
            self._counters.report_fallen_back(
                {k: v for k, v in saved.counters.items() if k in names}
            )

    def after_restore(self, feed: Feed, checkpoint: Checkpoint | None) -> None:
        """The tracked objects are ready for the loop's next step."""
        if checkpoint is not None and feed.is_stream:
            self._resume_checks.reload(feed)
        survey = self._untracked.survey()
        parallel.notice_own_wrappers(self._context, survey)
        parallel.check_peers(self._context, survey)
        parallel.check_parallel(self._context, self._tracked.objects)
        if not self._position.step:
            ranks.look_for_equal_shards(self._context)
            ranks.look_for_equal_stages(self._context)
        self._untracked.begin_loop(survey, is_resumed=bool(checkpoint and checkpoint.step))
        self._counters.begin_loop(survey)
        self._fit.begin_loop()
        if checkpoint is not None and (saved := checkpoint.manifest.checks) is not None:
            self._counters.report_fallen_back(saved.counters)
            counters.restore_passes(survey, saved.passes)
        self._loop_start, self._is_checked = self._position.step, True
        self._same_gradients = 0

    def leave_loop(self) -> None:
        """Let go of the loop's data, whose workers end once the script drops it too."""
        self._feed = self._dataset = None
        self._untracked.end_loop()

    def begin_step(self, feed: Feed) -> StepWatch | None:
        self._is_checked = False
        if (taken := self._position.step - self._loop_start) < FIRST_STEPS:
            has_data = bool(feed.reader or feed.plan.epochs)
            self._watch = StepWatch(self._context, has_data=has_data, is_first=not taken)
        return self._watch

    def end_step(self, feed: Feed) -> bool:
        """The step is finished, and the position counts it. Return whether the checks have run."""
        step = self._position.step
        self._context.recorder.end_step(step, feed.samples_digest(step - 1))
        if step in self._weights_wanted:
            self._note_weights()
        if self._watch is None:
            return False
        self._after_first_step(self._watch)
        return True

    def end_epoch(self) -> None:
        """Look at what changes only once in an epoch, such as most schedulers."""
        if not self._is_checked:
            self._look(self._untracked.survey(), is_early=False, may_stop=False)

    def leave_step(self, *, on_purpose: bool) -> None:
        """The script has left the loop. Other ranks that have not are waiting for these checks."""
        self._context.recorder.forget_step()
        if on_purpose and self._watch is not None:
            self._after_first_step(self._watch)
        elif self._watch is not None:
            self._watch.close()
            self._watch = None

    def _after_first_step(self, watch: StepWatch) -> None:
        self._watch, observed = None, watch.end()
        self._gathers |= observed.gathers
        self._same_gradients += observed.same_gradients
        if self._same_gradients == FIRST_STEPS:
            self._findings.notice("ranks", "batch", _ONE_BATCH)
        if observed.peers_differ:
            self._findings.notice("ranks", "peers", mesh.PEERS_DIFFER)
        if observed.uneven_buffers:
            self._findings.notice("exact", "buffers", _uneven(observed.uneven_buffers))
        may_stop, self._steps_that_may_stop = (
            self._steps_that_may_stop > 0,
            self._steps_that_may_stop - 1,
        )
        self._look(self._untracked.survey(), is_early=True, may_stop=may_stop)

    def _look(self, survey: Survey, *, is_early: bool, may_stop: bool) -> None:
        assert self._dataset is not None
        taken, self._is_checked = self._position.step - self._loop_start, True
        self._untracked.look(survey, is_first=taken <= 1, search_heap=may_stop and taken == 1)
        if is_early or self._fit_was_seen != self._position.step:
            self._fit.look(self._untracked.ignored, is_early=may_stop)
        if not is_early or taken == FIRST_STEPS:
            self._dataset.look()
        ranks.compare_weights(self._context, self._tracked.objects)
        found = itertools.chain.from_iterable(collectives.gather(self._findings.take_noticed()))
        self._refusal = self._findings.record(found, may_stop=may_stop) or self._refusal

    def raise_if_refused(self) -> None:
        if self._refusal is not None:
            raise self._refusal

    def report(self) -> Report:
        """What this rank adds to the exchange at a sync point."""
        began, position = time.monotonic(), self._position
        has_trained = position.step > self._loop_start and world.is_main()
        if has_trained and began >= self._next_weights_at:
            self._note_weights()
            if not self._is_checked:
                self._fit.look(self._untracked.ignored, is_early=False)
                self._fit_was_seen = position.step
            self._next_weights_at = began + (time.monotonic() - began) / _SHARE_OF_TIME
        elif has_trained and not self._context.recorder.has_losses:
            self._note_weights()  # After a plain `backward`, only they show the computation.
        self._has_had_losses |= self._context.recorder.has_losses
        rows = self._context.recorder.drain(self._resume_checks.conditions)
        if len(rows) and self._feed is not None and self._feed.is_from_arrays:
            rows[:, BATCH] = 0  # Only the last step's is taken, for a resume to load it again.
            rows[-1, BATCH] = digests.batch_digest(self._feed.gathered(int(rows[-1, STEP]) - 1))
        # What is noticed before a loop's first step waits for that step's checks, which may raise.
        findings = self._findings.take_noticed() if position.step > self._loop_start else []
        plain = self._context.plain_backward
        return Report(rows, findings, plain.tally.before_sync() if plain else 0)

    def _note_weights(self) -> None:
        """Rank 0's weights and norm statistics or, with no model, the tracked tensors."""
        if world.is_main():
            weights = [x for model in self._tracked.of_kind("model") for x in _tensors_of(model)]
            objects = (each.obj for each in self._tracked.objects.values())
            weights = weights or list(filter(backends.tensors_of, objects))
            digest = sampling.tensors_digest(sampling.spread(weights, _SAMPLED_WEIGHTS))
            self._context.recorder.note_weights(self._position.step, digest)

    def at_sync(self, decision: Decision, feed: Feed) -> None:
        """Call it before the decision is carried out. It raises if the resume has parted."""
        found = (finding for report in decision.reports for finding in report.findings)
        self._findings.record(found, may_stop=False)
        if (plain := self._context.plain_backward) is not None:
            plain.tally.after_sync()
            current, passes = mesh.current(), [each.backward_passes for each in decision.reports]
            if any(len({passes[n] for n in each}) > 1 for each in current.partition(current.data)):
                raise OnwardError(UNEQUAL)
        self._resume_checks.at_sync([each.digests for each in decision.reports], world.rank(), feed)

    def at_save(self) -> ForChecks:
        """Run the checks, and return what the checkpoint is to hold for those of a resume."""
        assert self._dataset is not None
        saved, survey = self._saved, self._untracked.survey()
        if not self._is_checked:
            self._look(survey, is_early=False, may_stop=False)
        elif self._position.step > self._loop_start:
            self._dataset.look()
        self._next_weights_at = 0.0  # A resume from here should soon have weights to compare.
        changed = self._counters.changed(survey)
        by_rank = collectives.gather((self._dataset.is_fixed, self._has_had_losses))
        return ForChecks(
            attempt=self._attempt.number or 0,
            last=self._resume_checks.last,
            contents=list(self._dataset.contents),
            data_is_fixed=all(is_fixed for is_fixed, _ in by_rank)
            and (saved is None or saved.data_is_fixed),
            counters={
                **(saved.counters if saved else {}),
                **{self._context.scrub(name): value for name, value in changed.items()},
            },
            passes=counters.passes_of_loaders(survey),
            gathers=self._gathers or (saved is not None and saved.gathers),
            has_plain_backward=mesh.is_declared() and not any(has for _, has in by_rank),
        )


def _tensors_of(model: Any) -> list[Any]:
    return [*weights_of(model), *backends.owner_of_model(model, "track").training.statistics(model)]


_ONE_BATCH = (
    "All ranks compute the same gradient, so they are training on one and the same batch. Random "
    "draws are equal on all ranks, except inside `for _ in step:`. Draw the batch there, or give "
    "`run.steps` a Loader."
)


def _uneven(buffers: list[str]) -> str:
    return (
        f"Each micro-batch writes other values to {listed(buffers, 3)}, and `exact` keeps only "
        "what micro-batch 0 wrote. Update such a buffer after the loop over the micro-batches, "
        "from the values of all of them, or turn `exact` off."
    )
