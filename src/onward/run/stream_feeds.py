"""The feeds of data that has no indices: an iterable dataset, and `Shards`."""

import functools
from collections.abc import Generator
from typing import Any

from onward.checkpoints.manifest import LoopPlan
from onward.data.loader import Loader, reader_of
from onward.data.shard_stream import ShardStream, StepReader, owners_of
from onward.data.shards.chunks import Bad
from onward.data.stream import Stream
from onward.metrics.progress import Progress
from onward.run.context import Context
from onward.run.feed import Feed
from onward.run.shard_places import ShardPlace


class StreamFeed(Feed):
    is_stream = True

    def __init__(
        self, context: Context, loader: Loader, plan: LoopPlan, first: int, stream: Stream
    ) -> None:
        super().__init__(context, loader, plan, first)
        self._stream = stream

    def step_back(self) -> bool:
        return self._stream.step_back()

    def _open(self, index: int, skip: int) -> Generator[Any]:
        self._close_batches()
        return self._read(range(index, max(self.plan.total, index + 1)))

    def _read(self, steps: range) -> Generator[Any]:
        assert self.reader is not None
        bars: list[Progress] = []
        watchdog = self._context.watchdog

        def show_rereading(done: int, total: int) -> None:
            bars[:] = bars or [Progress("rereading", 0, total)]
            watchdog.note_progress()
            bars[0].tick(done)

        def sizes_of(step: int) -> list[int]:
            return self.layout(step).sizes

        self._openings += 1
        seed, workers, is_first = self.reader.seed, self.reader.num_workers, self._openings == 1
        return self._stream.steps(
            steps, sizes_of, seed, workers, show_rereading, self._skips, is_first
        )

    def pass_over(self) -> None:
        """Bring the stream to its saved position, without taking a step."""
        self._openings += 1
        for _ in self._read(range(self.plan.total, self.plan.total)):
            pass


class ShardFeed(Feed):
    is_stream = True

    def __init__(
        self, context: Context, loader: Loader, plan: LoopPlan, first: int, places: list[ShardPlace]
    ) -> None:
        super().__init__(context, loader, plan, first)
        stream = reader_of(loader).stream
        assert isinstance(stream, ShardStream)
        self._stream, self._places, self._collate = stream, places, stream.collator(loader.seed)
        self._steps: StepReader | None = None
        # The latest step and its samples. If `collate_fn` fails on one rank and the script tries
        # again, that rank must not read again, since the ranks read together.
        self._latest: tuple[int, dict[int, Any]] | None = None

    def step_back(self) -> bool:
        if can := all(place.can_step_back for place in self._places):
            for place in self._places:
                place.step_back()
        return can

    def _open(self, index: int, skip: int) -> Generator[Any]:
        self._close_batches()
        return self._micro_batches(range(index, max(self.plan.total, index + 1)), skip)

    def _micro_batches(self, steps: range, skip: int) -> Generator[Any]:
        for step in steps:
            if self._latest is None or self._latest[0] != step:
                reader = self._steps = self._steps or self._reader_of(steps)
                if count := self._skips.get(step):
                    reader.skip(step, count, self._context.watchdog.note_progress)
                    self._advance(reader)
                self._latest = step, reader.take(step)[0]
                self._advance(reader)
            samples = self._latest[1]
            for number, cut in self.layout(step).cuts[skip:]:
                taken = [samples[slot] for slot in range(cut.start, cut.stop)]
                yield self._collate((taken, f"load/{step}/{number}"))
            skip = 0

    def _advance(self, reader: StepReader) -> None:
        for place, position in zip(self._places, reader.positions, strict=True):
            place.advance(position)

    def _reader_of(self, steps: range) -> StepReader:
        assert self.reader is not None
        assert self._timeline is not None
        seed, workers = self.reader.seed, self.reader.num_workers
        starts = [place.start(seed, self._stream.shuffle) for place in self._places]
        owners = functools.lru_cache(8)(lambda size: owners_of(self.layouts.of_size(size).sizes))

        def owners_in(step: int) -> list[int]:
            return owners(self.layout(step).batch_size)

        return StepReader(
            self._stream, starts, self._timeline, owners_in, steps, seed, workers, self._note_skip
        )

    def _note_skip(self, bad: Bad) -> None:
        self._context.findings.notice(
            "skipped", bad.message, f"Skipped: {bad.message}", stops=False
        )

    def close(self) -> None:
        super().close()
        if self._steps is not None:
            self._steps.close()
        self._steps = self._latest = None
