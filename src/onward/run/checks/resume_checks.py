"""`ResumeChecks`: whether an attempt may go on from its checkpoint, and whether it repeats it."""

import json
from collections.abc import Callable

import xxhash

from onward.backends.protocol import Array
from onward.checkpoints.checkpoint import Checkpoint
from onward.checkpoints.kinds import weights_of
from onward.checkpoints.manifest import LastStep
from onward.checkpoints.shards import shard_of
from onward.checkpoints.tracked_state import TrackedState
from onward.config.settings import spelt
from onward.dist import collectives, mesh
from onward.errors import OnwardError
from onward.run import data_plan
from onward.run.attempt import Attempt
from onward.run.checks import digests, ranks
from onward.run.checks.dataset import DatasetCheck
from onward.run.checks.digests import BATCH, CONDITIONS, SAMPLES, STEP
from onward.run.checks.proof import Parting, Proof
from onward.run.context import Context
from onward.run.feed import Feed
from onward.run.reporter import Reporter


class ResumeChecks:
    """All ranks must call each method.

    Attributes:
        conditions: A digest of all that this loop's bits depend on, or 0 if they need not repeat.
        last: The digests of the latest step, for a checkpoint.
        steps_with_weights: The steps after which an earlier attempt took a digest of the weights.
    """

    def __init__(
        self,
        context: Context,
        attempt: Attempt,
        tracked: TrackedState,
        reporter: Reporter,
        environment: Callable[[], object],
        may_stop: bool,
    ) -> None:
        self.conditions = 0
        self.last: LastStep | None = None
        self.steps_with_weights: list[int] = []
        self._context, self._findings, self._attempt = context, context.findings, attempt
        self._tracked, self._reporter = tracked, reporter
        self._environment, self._may_stop = environment, may_stop
        self._proof = Proof(attempt, digests.NO_ROWS, compares_bits=False)
        self._may_read = False  # Whether loading a batch again is harmless, and gives the same.
        self._has_taken_steps = False

    def begin_loop(self, feed: Feed) -> None:
        context = self._context
        repeats = context.backend is None or context.backend.devices.is_deterministic(
            context.device
        )
        sizes = [] if feed.plan.epochs else feed.plan.micro_batches  # Each pass has its own.
        if sizes and feed.fixed_layout is None and feed.loader is not None:
            sizes = [feed.loader.micro_batch_size or -len(sizes)]
        local = [self._environment(), self._attempt.count_changes(), sizes]
        if mesh.is_declared():  # Another plan adds in another order.
            shards = (shard_of(p) for model in context.parallel_models for p in weights_of(model))
            local += [
                mesh.current().axes,
                mesh.data_size(),
                [each and each.region for each in shards],
            ]
        by_rank = collectives.gather((repeats, local))
        digest = xxhash.xxh3_64_intdigest(json.dumps(by_rank).encode())
        self.conditions = digests.short(digest) if all(each for each, _ in by_rank) else 0
        if feed.plan.end is None and not self._has_taken_steps:
            self._has_taken_steps = True
            if self._may_stop and (refusal := self._findings.refusal_of_resume()):
                self._reporter.put_back_later_rows()
                raise refusal

    def open(self, checkpoint: Checkpoint, feed: Feed, dataset: DatasetCheck) -> None:
        """Compare the data with the checkpoint's. The tracked objects are restored afterwards."""
        context, saved, objects = self._context, checkpoint.manifest.checks, self._tracked.objects
        if context.settings.resume:
            self._findings.accept_all()
        if feed.plan.end is None:
            ranks.check_change_of_ranks(
                checkpoint, objects, is_accepted=bool(context.settings.resume)
            )
        if saved is None:
            return
        earlier = collectives.decided_by_main(
            lambda: self._earlier_rows(saved.attempt, checkpoint.step)
        )
        bits = bool(
            self.conditions and not context.settings.resume and not self._findings.has("kernel")
        )
        self._proof = Proof(self._attempt, earlier, compares_bits=bits)
        self.steps_with_weights, self.last = self._proof.steps_with_weights, saved.last
        uses_state = dataset.uses_any([each.obj for each in objects.values()])
        self._may_read = saved.data_is_fixed and not any(collectives.gather(uses_state))
        has_grown = checkpoint.manifest.loops[-1].data.get(data_plan.SAMPLES) != feed.plan.data.get(
            data_plan.SAMPLES
        )
        if has_grown:  # The plan has compared what there was before.
            parting = None
        elif not uses_state or len(checkpoint.manifest.loops) == 1:
            is_alike = bits and saved.last is not None and saved.last.conditions == self.conditions
            parting = dataset.compare(saved.contents, with_floats=is_alike)
        else:  # What the script has tracked since its first loop is not restored yet.
            parting = None
        self._judge(collectives.broadcast(parting))

    def _earlier_rows(self, writer: int, step: int) -> Array:
        """The digests after `step` of the checkpoint's writer, and of those who went on from it."""
        records = enumerate(self._attempt.earlier_attempts, 1)
        attempts = [n for n, each in records if n >= writer and each.from_step <= step]
        return digests.read_after(self._attempt.folder, attempts, step)

    def reload(self, feed: Feed) -> None:
        """Load the checkpoint's last batch again, if it is this loop's."""
        last, position = self.last, self._context.position
        if last is None or last.loop != position.loops_entered or last.step <= feed.plan.start:
            return
        if feed.reader is None and feed.dataset is None:
            return
        # A stream can go back by one step only, and a finished one may take hours to read again.
        if feed.is_stream and (last.step != position.step or feed.plan.end is not None):
            return
        may_read = self._may_read and feed.may_reread
        self._judge(self._proof.reload(feed, last, self.conditions, may_read=may_read))

    def at_sync(self, by_rank: list[Array], rank: int, feed: Feed) -> None:
        """Compare the steps since the last sync point, and store their digests."""
        if not len(rows := digests.rows_of_run(by_rank)):
            return
        rows[by_rank[0][:, BATCH] == 0, BATCH] = 0
        if self._findings.has("kernel"):
            self._proof.compare_only_samples()
        self._judge(self._proof.compare(rows, by_rank[rank], feed, may_read=self._may_read))
        if (number := self._attempt.number) is not None:
            digests.append(self._attempt.folder, number, rows)
        step, conditions, samples, batch = rows[-1, [STEP, CONDITIONS, SAMPLES, BATCH]].tolist()
        self.last = LastStep(step, self._context.position.loops_entered, conditions, samples, batch)

    def _judge(self, parting: Parting | None) -> None:
        """The finding itself stops no resume, since the next attempt compares again."""
        if parting is None or self._findings.is_accepted("proof", parting.subject):
            return
        self._findings.record_of_resume("proof", *parting, is_logged=not self._may_stop)
        if self._context.settings.resume:
            self._findings.accept_all()
        if self._may_stop:
            self._reporter.put_back_later_rows()
            raise OnwardError(
                f"This attempt does not repeat the last one. {parting.message} Put that right, or "
                f"add {spelt('resume')} to go on all the same, or {spelt('fresh')} to start again."
            )
