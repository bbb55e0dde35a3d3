"""`CheckpointWriter`: a quick copy between two steps, and the writing in the background."""

import copy
import functools
import logging
import threading
import time
from typing import Any, Protocol

import msgspec

from onward import files
from onward.checkpoints import adapters, retention
from onward.checkpoints.checkpoint import Checkpoint
from onward.checkpoints.final import FinalState
from onward.checkpoints.finite import not_finite
from onward.checkpoints.folder import CheckpointFolder
from onward.checkpoints.manifest import BestScore, FileEntry, Manifest, SavedPosition, Stages
from onward.checkpoints.rank_files import Content, RankFiles
from onward.checkpoints.retention import LASTING_SECONDS, Lifetime
from onward.checkpoints.scored import ScoredWeights
from onward.checkpoints.tensor_file import TensorFile
from onward.checkpoints.tracked_state import TrackedState
from onward.checkpoints.written_once import without_replicas
from onward.config.settings import DEFAULT_KEEP, BestRule, Settings
from onward.dist import collectives, mesh, world
from onward.dist.shared_store import SharedStore
from onward.errors import CheckpointError, OnwardError, listed

logger = logging.getLogger("onward")


class RunFolder(Protocol):
    """What the writer needs of the rest of the run's folder. Only rank 0 calls it."""

    def prepare_for_checkpoint(self) -> None:
        """Make sure that what a manifest refers to is on the disk, or raise."""

    def record_checkpoint(self, manifest: Manifest) -> None:
        """A checkpoint has been published. This is called from the writer's thread."""

    def record_best(self, best: BestScore) -> None:
        """The latest checkpoint has turned out to be the best."""


class CheckpointWriter:
    """Owns the writing thread and its buffers, and knows the latest and the best checkpoint."""

    def __init__(
        self,
        folder: CheckpointFolder,
        run_folder: RunFolder,
        tracked: TrackedState,
        store: SharedStore | None,
        settings: Settings,
        latest: Checkpoint | None,
    ) -> None:
        # On ranks other than 0, this is brought up to date only by a save that is waited for.
        self.latest = latest
        self.best = latest.manifest.best if latest else None
        self.rule = settings.best or (BestRule(*self.best.rule) if self.best else None)
        self.longest_write = 0.0  # In seconds.
        self.last_write = 0.0  # Likewise.
        self.saves = 0  # In this attempt.
        # When the last checkpoint was taken that is not interim, and the latest one that is kept.
        self._lasting_at = (latest and latest.manifest.interim_since) or time.time()
        self._kept_step = latest.step if latest and latest.manifest.kept else None
        self._folder, self._run_folder, self._tracked = folder, run_folder, tracked
        self._store, self._keep = store, settings.keep or DEFAULT_KEEP
        self._rank_files, self._scored = RankFiles(folder), ScoredWeights(tracked)
        self._final: FinalState | None = None
        self._thread: threading.Thread | None = None
        self._failure: BaseException | None = None  # Of the thread, for `wait` to raise.
        self._abandoned = threading.Event()

    def note_scored(self, step: int, score: float | None) -> None:
        """The weights have just been scored, and may change before the step ends.

        This uses no collective. All ranks must call with a known score, but any may without one.

        Args:
            step: The number that a checkpoint at the end of the current step will have.
            score: The value that the rule for the best checkpoint names, or None if it is not
                known yet. The weights are copied unless this is known not to beat the best.
        """
        if self.rule is None:
            return
        rows = [{"step": step, self.rule[1]: score}]
        if score is None or retention.new_best(self.rule, self.best, rows, step):
            self._scored.note(step, shards_only=score is not None and not world.is_main())

    def consider_score(self, rows: list[dict[str, Any]], step: int) -> bool:
        """Whether the `rows` make `step` the best so far. If so, the caller must save it."""
        best = retention.new_best(self.rule, self.best, rows, step)
        self.best = best or self.best
        return best is not None

    def consider_late_score(self, rows: list[dict[str, Any]], step: int) -> None:
        """Mark the latest checkpoint if it scored best after it was saved. All ranks must call."""
        best, latest = retention.new_best(self.rule, self.best, rows, step), self.latest
        if best is None or latest is None or latest.step != step:
            return
        if not self._tracked.has_weights_of(latest):
            return  # The score belongs to weights that no checkpoint has.
        self.best = best
        if world.is_main():
            outdated = latest.scored_files()  # The new score is that of the step's last weights.
            kept = {
                file: each for file, each in latest.manifest.files.items() if file not in outdated
            }
            manifest = msgspec.structs.replace(latest.manifest, best=best, files=kept)
            try:
                self._folder.replace_manifest(manifest)
                self.latest = Checkpoint(latest.path, manifest)
                self._folder.remove_files(step, outdated)
            except OSError as error:
                raise CheckpointError(f"Cannot mark {latest.path} as the best: {error}.") from error
            self._folder.rotate(self._keep, manifest)
            self._run_folder.record_best(best)

    @property
    def is_busy(self) -> bool:
        """On rank 0, whether any rank is still writing."""
        return self._thread is not None and self._thread.is_alive()

    def save(self, position: SavedPosition, lifetime: Lifetime, *, wait: bool) -> None:
        """All ranks must call. With `wait`, the checkpoint is on the disk when this returns."""
        self.wait()  # The last write is using the buffers until then.
        stages, split = self._tracked.stages()
        contents, others_write = self._rank_files.collect(self._tracked.objects, split)
        if self.best is not None and self.best.step == position.step:
            contents |= self._scored.files(position.step, contents, split) or self._scored_before()
        if others_write:
            contents = without_replicas(contents, self._tracked.objects)
        self.saves += 1
        entries_key = f"entries/{self.saves}" if others_write else None
        job = self._manifest(position, lifetime, stages), contents, entries_key
        if wait:
            self._write(*job)
            self.wait()
            self.latest = collectives.broadcast(self.latest)
        elif others_write or world.is_main():
            self._thread = threading.Thread(target=self._write, args=job, name="onward-writer")
            self._thread.start()

    def note_final(self) -> None:
        """The script has asked for a save outside a loop. It gets this if no loop follows."""
        if world.is_main() and self.latest is not None:
            self._final = FinalState(self._tracked, self.latest)

    def forget_final(self) -> None:
        self._final = None

    def check_final_is_whole(self) -> None:
        """Rank 0 alone stores the state after the last step. All ranks must call."""
        _, split = self._tracked.stages()
        changed = self._tracked.differing_from(self.latest) if split and self.latest else ()
        for name in (name for name in changed if name in split):
            raise OnwardError(
                f"`run.save()` was called after the training loop, and cannot store the sharded "
                f"`{name}` there. Gather its state, and use `onward.save(path, state)`."
            )

    def save_final(self) -> None:
        """Only rank 0's state is stored. If only other ranks have asked, it is taken now."""
        if not world.is_main() or (latest := self.latest) is None:
            return
        final = self._final or FinalState(self._tracked, latest)
        contents = {file: content() for file, content in final.files.items()}
        try:
            self.latest = self._folder.add_final(latest, final.kinds, contents)
        except OSError as error:
            raise self._folder.discard(latest.step, error) from error

    def _scored_before(self) -> dict[str, Content]:
        """If the best step is being saved a second time, the scored weights of the first time."""
        latest = self.latest
        if not world.is_main() or latest is None or latest.manifest.best != self.best:
            return {}
        return {file: functools.partial(latest.read, file) for file in latest.scored_files()}

    def keep_latest(self) -> None:
        """Exempt the latest checkpoint from rotation. All ranks must call, outside a loop."""
        if (latest := self.latest) is None or latest.manifest.kept:
            return
        manifest = msgspec.structs.replace(latest.manifest, kept=True, interim_since=msgspec.UNSET)
        if world.is_main():
            self._folder.replace_manifest(manifest)
        self.latest, self._kept_step = Checkpoint(latest.path, manifest), latest.step

    def _manifest(
        self, position: SavedPosition, lifetime: Lifetime, stages: dict[str, Stages]
    ) -> Manifest:
        """Without its files. It shares nothing with what training goes on to change."""
        tracked, now, current = self._tracked, time.time(), mesh.current()
        is_interim = lifetime is Lifetime.INTERIM and now < self._lasting_at + LASTING_SECONDS
        self._lasting_at = self._lasting_at if is_interim else now
        self._kept_step = position.step if lifetime is Lifetime.KEPT else self._kept_step
        models = (each for each in tracked.objects.values() if each.kind == "model")
        configs = {each.name: found for each in models if (found := adapters.configs_of(each.obj))}
        manifest = Manifest(
            **msgspec.structs.asdict(position),
            time=files.timestamp(),
            ranks=world.world_size(),
            mesh=dict(current.axes) if mesh.is_declared() else msgspec.UNSET,
            data_ranks=list(current.data_ranks) if current.has_peers else msgspec.UNSET,
            stages=stages or msgspec.UNSET,
            kinds={name: each.kind for name, each in tracked.objects.items()},
            best=self.best,
            modes=tracked.modes(),
            groups=tracked.added_groups(),
            finite_weights=tracked.finite_weights,
            from_config=tracked.from_config.first_values,
            files={},
            interim_since=self._lasting_at if is_interim else msgspec.UNSET,
            kept=self._kept_step == position.step or msgspec.UNSET,
            adapters=configs or msgspec.UNSET,
        )
        return copy.deepcopy(manifest)

    def _write(
        self, manifest: Manifest, copies: dict[str, Content], entries_key: str | None
    ) -> None:
        began = time.monotonic()
        try:
            contents = {file: content() for file, content in copies.items()}
            for file, content in contents.items():
                name = file.partition(".")[0]
                keys = not_finite(content, manifest.finite_weights.get(name, ()))
                self._refuse_not_finite(name, keys, manifest.step)
            entries = {}
            if contents or world.is_main():
                source = self._folder.source_for(manifest, self._keep)
                entries = self._folder.write(manifest.step, contents, source)
            complete = self._join_entries(entries, entries_key)
            if complete is not None:
                self._publish(msgspec.structs.replace(manifest, files=complete))
        except OSError as error:
            self._failure = self._folder.discard(manifest.step, error)
        except Exception as error:
            self._failure = error
        self.last_write = time.monotonic() - began
        self.longest_write = max(self.longest_write, self.last_write)

    def _join_entries(
        self, entries: dict[str, FileEntry], entries_key: str | None
    ) -> dict[str, FileEntry] | None:
        """On rank 0, the entries of all ranks' files once they are written. Elsewhere, None.

        They go through the store, because this thread must not use the training's collectives.
        """
        if entries_key is None or self._store is None:
            return entries if world.is_main() else None
        if not world.is_main():
            self._store.put(f"{entries_key}/{world.rank()}", msgspec.json.encode(entries).decode())
            return None
        for rank in range(1, world.world_size()):
            if (text := self._store.wait(f"{entries_key}/{rank}", self._abandoned)) is None:
                return None
            entries |= msgspec.json.decode(text, type=dict[str, FileEntry])
        return entries

    def _publish(self, manifest: Manifest) -> None:
        self._run_folder.prepare_for_checkpoint()
        self.latest = self._folder.publish(manifest)
        self._folder.rotate(self._keep, manifest)
        self._run_folder.record_checkpoint(manifest)
        logger.debug("Saved %s.", self.latest.path)

    def _refuse_not_finite(self, name: str, keys: list[str], step: int) -> None:
        if keys:
            kept = f" The last good checkpoint is {self.latest.path}." if self.latest else ""
            raise OnwardError(
                f"After step {step}, `{name}` has weights that are not finite: {listed(keys, 3)}. "
                f"No checkpoint is made of them.{kept}"
            )

    def check_weights(self, step: int) -> None:
        """Raise now if the weights are not finite, instead of at the next save."""
        for name, tracked in self._tracked.objects.items():
            if watched := self._tracked.finite_weights.get(name):
                live = TensorFile.viewing(*tracked.storable())
                self._refuse_not_finite(name, not_finite(live, watched), step)

    def raise_if_failed(self) -> None:
        """Raise the error of a background write, if there was one, without waiting."""
        if self._failure is not None:
            self.wait()

    def wait(self) -> None:
        """Wait until the background write is over, and raise its error if it had one."""
        if self._thread is not None:
            self._thread.join()
        if (failure := self._failure) is not None:
            self._failure = None
            raise failure

    def abandon(self, seconds: float | None = None) -> None:
        """The attempt is ending. Let this rank's write finish, but wait for no other rank's."""
        self._abandoned.set()
        if self._thread is not None:
            self._thread.join(seconds)
        if (failure := self._failure) is not None:
            self._failure = None
            logger.error("%s", failure)
