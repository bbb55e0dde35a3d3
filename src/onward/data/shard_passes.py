"""A plain `for` loop over a `Loader` whose dataset is `Shards`, or a `Mix` that has some."""

import contextlib
import sys
from collections.abc import Generator
from typing import Any

import msgspec
import xxhash

from onward.data import split
from onward.data.batch_reader import BatchReader
from onward.data.shard_stream import ShardStream, StepReader, owners_of
from onward.data.shards.ledger import Position
from onward.data.shards.reader import AtEnd, first_position
from onward.data.timeline import Anchor, Timeline
from onward.dist import mesh
from onward.dist.seeding import generators_kept
from onward.errors import OnwardError


class ShardPasses:
    """The place of a plain `for` loop. A mix has no end, so each pass goes on from the last."""

    def __init__(
        self, reader: BatchReader, stream: ShardStream, micro_batch_size: int | None
    ) -> None:
        self._reader, self._stream, self._micro_batch_size = reader, stream, micro_batch_size
        self._is_mix = len(stream.parts) > 1
        self._timeline: Timeline | None = None
        self._step = 0  # It counts on through the passes.
        self._micro_batch = 0  # How many of that step's this rank has yielded.
        self._positions: tuple[Position, ...] = ()  # Before that step.
        self._is_at_start = True

    def restart(self) -> None:
        self._is_at_start = not (self._is_mix and self._positions)

    def _files(self) -> str:
        listed = [[(file.name, file.size) for file in each.files] for each in self._stream.recipes]
        return xxhash.xxh3_64_hexdigest(msgspec.json.encode(listed))

    def state(self, epoch: int) -> dict[str, Any]:
        return {
            "epoch": epoch,
            "step": self._step,
            "micro_batch": self._micro_batch,
            "files": self._files(),
            "positions": msgspec.json.encode(self._positions).decode(),
            "is_at_start": self._is_at_start,
        }

    def go_to(self, state: dict[str, Any]) -> None:
        if state.get("files") != self._files():
            raise OnwardError(
                "This position was saved with other files, by their names and sizes. Use those "
                "files, or start anew."
            )
        self._step, self._micro_batch = state["step"], state["micro_batch"]
        self._positions = msgspec.json.decode(state["positions"], type=tuple[Position, ...])
        self._is_at_start = state["is_at_start"]

    def _start_of(self, epoch: int) -> tuple[Position, ...]:
        """The tokens that the pass before has left over come first."""
        seed, shuffle = self._reader.seed, self._stream.shuffle
        starts = tuple(first_position(x, seed, shuffle, epoch) for x in self._stream.recipes)
        for last in self._positions:
            rest = last.rest if last.of.epoch + 1 == epoch and not any(last.marks) else ()
            return (starts[0]._replace(rest=rest, skipped=last.skipped),)
        return starts

    def batches(self, epoch: int) -> Generator[Any]:
        """The rest of the pass."""
        reader, rules, rank, ranks = (
            self._reader,
            self._reader.rules,
            mesh.data_rank(),
            mesh.data_size(),
        )
        if self._is_at_start:
            self._positions, self._micro_batch, self._is_at_start = self._start_of(epoch), 0, False
        self._timeline = timeline = self._timeline or Timeline(
            rules, Anchor(rules.first_segment(0), 0)
        )
        # Ranks that shuffle are taken to be training, where DDP needs a last batch on each rank.
        tops_up = reader.shuffle and ranks > 1 and not rules.drop_last
        steps, collate = range(self._step, sys.maxsize), self._stream.collator(reader.seed)

        def owners_in(step: int) -> list[int]:
            return owners_of(split.even(timeline.segment(step).batch_size, ranks))

        # The first step needs no other rank, since a script may look at a batch on one rank alone.
        starts = list(zip(self._stream.recipes, self._positions, strict=True))
        opened = StepReader(
            self._stream,
            starts,
            timeline,
            owners_in,
            steps,
            reader.seed,
            reader.num_workers,
            solo_steps=1,
        )
        with contextlib.closing(opened):
            for step in steps:
                if not self._is_mix and self._positions[0].of.epoch > epoch:
                    return  # The last step was topped up.
                size = timeline.segment(step).batch_size
                cuts = split.plain_cuts(size, size, self._micro_batch_size, rank, ranks)
                with generators_kept():
                    samples, empty = opened.take(step, AtEnd.TOP_UP if tops_up else AtEnd.STOP)
                    pieces = [
                        [samples[s] for s in range(size)[cut] if s in samples] for cut in cuts
                    ]
                    made = [
                        collate((x, f"load/plain/{step}/{cut.start}"))
                        for x, cut in zip(pieces, cuts, strict=True)
                        if x
                    ]
                is_dropped = empty == size or (empty and rules.drop_last)
                made = [] if is_dropped else made[self._micro_batch :]
                for batch in made[:-1]:
                    self._micro_batch += 1
                    yield batch
                self._step, self._micro_batch = step + (not is_dropped), 0
                self._positions = opened.positions
                yield from made[-1:]
                if empty:
                    return
