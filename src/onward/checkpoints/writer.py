"""Taking checkpoints: a quick copy at the commit point, and the rest in the background."""

import json
import logging
import math
import threading
import time
from collections.abc import Callable
from typing import Any

from onward import files
from onward.checkpoints import manifest as manifests
from onward.checkpoints.finite import not_finite
from onward.checkpoints.folder import Checkpoint, CheckpointFolder, file_name
from onward.checkpoints.snapshot import Snapshots
from onward.checkpoints.tensor_file import TensorFile
from onward.checkpoints.tracked_state import Keeper
from onward.config.settings import BestRule, Settings
from onward.dist import collectives, world
from onward.errors import CheckpointError, OnwardError, listed
from onward.metrics.rows import Row
from onward.run.attempt import Attempt
from onward.rundir import metadata

logger = logging.getLogger("onward")

Taken = dict[str, Callable[[], TensorFile]]


class Saver:
    def __init__(self, attempt: Attempt, keeper: Keeper, settings: Settings) -> None:
        self.latest: Checkpoint | None = keeper.checkpoint
        self.best: dict[str, Any] | None = self.latest.manifest["best"] if self.latest else None
        self.rule = settings.best or (BestRule(*self.best["rule"]) if self.best else None)
        self.failure: BaseException | None = None  # Of the background write, for the loop to raise.
        self.longest = 0.0  # Seconds that a write has taken.
        self._attempt, self._keeper, self._keep = attempt, keeper, settings.keep
        self._store = CheckpointFolder(attempt.folder / "checkpoints")
        self._snapshots = Snapshots()
        self._writer: threading.Thread | None = None
        self._given_up = threading.Event()
        self._count = 0
        attempt.finish_writing = self.abandon

    def better_in(self, rows: list[Row], step: int) -> dict[str, Any] | None:
        """The new best, if the rows of `step` beat the old one."""
        if self.rule is None:
            return None
        mode, name = self.rule
        scores = [row[name] for row in rows[-64:] if row["step"] == step and name in row]
        if not scores or isinstance(scores[-1], str) or math.isnan(score := scores[-1]):
            return None
        if self.best is not None and tuple(self.best["rule"]) == self.rule:
            old = float(self.best["value"])
            if score <= old if mode == "max" else score >= old:
                return None
        return {
            "rule": list(self.rule),
            "step": step,
            "value": score if math.isfinite(score) else str(score),
        }

    def _take(self) -> Taken:
        self.wait()  # The buffers are in use until then.
        return {
            name: self._snapshots.take(name, *tracked.flat())
            for name, tracked in self._keeper.objects.items()
            if world.is_main() or tracked.is_sharded or not self._keeper.is_replicated(tracked)
        }

    def save(self, step: int, position: dict[str, Any], *, wait: bool) -> None:
        """All ranks must call. With `wait`, the checkpoint is on the disk when this returns."""
        objects, rank, taken = self._keeper.objects, world.rank(), self._take()
        sharded = [name for name, tracked in objects.items() if tracked.is_sharded]
        own = {file_name(name, rank): (name, taken[name]) for name in (sharded if rank else taken)}
        own.update(self._of_other_ranks(taken))
        manifest = {"step": step, "time": metadata.now(), "ranks": world.world_size()}
        manifest |= {"objects": {name: tracked.kind for name, tracked in objects.items()}}
        manifest |= {"best": self.best, **position, **self._keeper.beside_state()}
        self._count += 1
        job = (json.loads(json.dumps(manifest)), own, f"shards/{self._count}" if sharded else None)
        if wait:
            self._write(*job)
            self.wait()
            self.latest = collectives.broadcast(self.latest)
        elif own or not rank:
            self._writer = threading.Thread(target=self._write, args=job, name="onward-writer")
            self._writer.start()

    def _of_other_ranks(self, taken: Taken) -> dict[str, tuple[str, Callable[[], TensorFile]]]:
        """On rank 0, the objects that other ranks have differently, such as generators."""
        objects = self._keeper.objects
        names = [
            n for n, t in objects.items() if not (t.is_sharded or self._keeper.is_replicated(t))
        ]
        if not names or not world.is_distributed():
            return {}
        checksums = collectives.gather({name: taken[name]().checksum for name in names})
        if all(theirs == checksums[0] for theirs in checksums):
            return {}
        own = {n: taken[n]() for n in names if checksums[world.rank()][n] != checksums[0][n]}
        everyone = collectives.gather(own)
        return {
            file_name(name, rank): (name, lambda record=record: record)  # type: ignore[misc]
            for rank, records in enumerate(everyone if world.is_main() else ())
            for name, record in records.items()
        }

    def _write(
        self,
        manifest: dict[str, Any],
        own: dict[str, tuple[str, Callable[[], TensorFile]]],
        key: str | None,
    ) -> None:
        step, began, board = manifest["step"], time.monotonic(), self._attempt.board
        try:
            for name, record in own.values():
                self._refuse_not_finite(name, record(), step)
            if own or world.is_main():
                manifest["files"] = self._store.write(
                    step, {f: record() for f, (_, record) in own.items()}
                )
            if key and board and not world.is_main():
                board.put(f"{key}/{world.rank()}", json.dumps(manifest["files"]))
            elif world.is_main():
                for rank in range(1, world.world_size()) if key and board else ():
                    if (theirs := board and board.wait(f"{key}/{rank}", self._given_up)) is None:
                        return
                    manifest["files"].update(json.loads(theirs or ""))
                self._publish(manifest)
            self._attempt.saved_step = step
        except OSError as error:
            self.failure = self._store.discard(step, error)
        except Exception as error:
            self.failure = error
        self.longest = max(self.longest, time.monotonic() - began)

    def _publish(self, manifest: dict[str, Any]) -> None:
        attempt = self._attempt
        assert attempt.journal is not None
        attempt.check_lock()
        files.sync(attempt.folder / "metrics.jsonl")  # The manifest counts on its length.
        self.latest = self._store.publish(manifest)
        attempt.saved_step = manifest["step"]
        self._store.rotate(self._keep, manifests.needed_by(manifest))
        attempt.journal.update(
            step=manifest["step"], best=manifest["best"], latest=manifest["metrics"]["latest"]
        )
        logger.debug("Saved %s.", self.latest.path)
        if attempt.mirror is not None:
            attempt.mirror.soon()

    def _refuse_not_finite(self, name: str, record: TensorFile, step: int) -> None:
        if keys := not_finite(record, self._keeper.watched.get(name, ())):
            kept = f"The last good one is {self.latest.path}." if self.latest else ""
            raise OnwardError(
                f"After step {step}, `{name}` has weights that are not finite: {listed(keys, 3)}. "
                f"No checkpoint is made of them. {kept}".strip()
            )

    def check_weights(self, step: int) -> None:
        """Raise now if the weights are not finite, and not only at the next save."""
        for name, tracked in self._keeper.objects.items():
            if self._keeper.watched.get(name):
                self._refuse_not_finite(name, TensorFile.of_flat(*tracked.flat()), step)

    def mark_best(self, best: dict[str, Any]) -> None:
        """A score that came after its step's checkpoint. All ranks must call."""
        latest = self.latest
        if latest is None or latest.step != best["step"] or not self._keeper.has_weights_of(latest):
            return  # It is the score of weights that no checkpoint has.
        self.best = best
        if world.is_main():
            try:
                self._store.amend(latest.step, best=best)
            except OSError as error:
                raise CheckpointError(f"Cannot mark {latest.path} as the best: {error}.") from error
            self._store.rotate(self._keep, manifests.needed_by({**latest.manifest, "best": best}))
            self._attempt.note(best=best)

    def wait(self) -> None:
        """Until the write in the background is over. Raises what it raised."""
        if self._writer is not None:
            self._writer.join()
        if (failure := self.failure) is not None:
            self.failure = None
            raise failure

    def abandon(self, seconds: float | None = None) -> None:
        """The attempt is failing: let this rank's write finish, but wait for no other rank's."""
        self._given_up.set()
        if self._writer is not None:
            self._writer.join(seconds)
        if self.failure is not None:
            logger.error("%s", self.failure)
