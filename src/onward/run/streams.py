"""`Streams`: the iterable datasets and `Shards` that a run trains on, whose positions it tracks."""

import collections
import functools
from collections.abc import Hashable
from typing import Any

import xxhash

from onward.checkpoints.manifest import LoopPlan
from onward.data.loader import Loader, reader_of
from onward.data.shard_stream import ShardStream
from onward.data.shards.chunks import Recipe
from onward.data.stream import Stream
from onward.dist import collectives
from onward.errors import OnwardError, listed
from onward.run.attempt import Attempt
from onward.run.context import Context
from onward.run.feed import Feed
from onward.run.resume import Resume
from onward.run.shard_places import FileList, ShardPlace
from onward.run.stream_feeds import ShardFeed, StreamFeed

# Checkpoints have files of these names, and the run's folder has the last.
_STREAM, _SHARDS, _FILE_LIST = "_stream{number}", "_shards{number}", "data/files-{number}.json"


class Streams:
    def __init__(self, context: Context, attempt: Attempt, resume: Resume) -> None:
        self._context, self._attempt, self._resume = context, attempt, resume
        self._streams: list[Stream] = []
        self._places: dict[Hashable, ShardPlace] = {}
        # The tracked names of those whose files the run's folder lists, among other names.
        self._listed = set(resume.pending.kinds if resume.pending else ())
        self._unwritten: list[FileList] = []

    @property
    def datasets(self) -> list[Any]:
        return [stream.dataset for stream in self._streams]

    def is_trained_on(self, dataset: Any) -> bool:
        return any(stream.dataset is dataset for stream in self._streams)

    def track(self, loader: Loader | None) -> None:
        """Track the position of each stream of the loader that no earlier loop has read."""
        stream = None if loader is None else reader_of(loader).stream
        if isinstance(stream, ShardStream):
            for key, recipe in zip(_keys(stream), stream.recipes, strict=True):
                if key not in self._places:
                    self._places[key] = place = ShardPlace(recipe)
                    self._resume.track({_SHARDS.format(number=len(self._places)): place})
        elif stream is not None and stream not in self._streams:
            self._track_stream(stream)

    def _track_stream(self, stream: Stream) -> None:
        for number, earlier in enumerate(self._streams):
            if earlier.dataset is stream.dataset:
                if earlier.sharded != stream.sharded:
                    raise OnwardError(
                        "An earlier loop has read this stream with another `sharded`."
                    )
                stream.take_over(earlier)
                self._streams[number] = stream
                return
        self._streams.append(stream)
        self._resume.track({_STREAM.format(number=len(self._streams)): stream.position})

    def feed(self, loader: Loader | None, plan: LoopPlan, first: int) -> Feed:
        """The feed of a loop that is to train. All ranks must call."""
        if loader is None or (stream := reader_of(loader).stream) is None:
            return Feed(self._context, loader, plan, first)
        if isinstance(stream, Stream):
            return StreamFeed(self._context, loader, plan, first, stream)
        keys = _keys(stream)
        if any(other != keys for other in collectives.gather(keys)):
            raise OnwardError(
                "The ranks' `Shards` have different files, by their names and sizes. Give each "
                "rank all the files, in the same order."
            )
        for key, recipe in zip(keys, stream.recipes, strict=True) if plan.end is None else ():
            number = list(self._places).index(key) + 1
            order = collectives.decided_by_main(functools.partial(self._list_files, number, recipe))
            self._places[key].use(recipe.in_order(order))
        return ShardFeed(self._context, loader, plan, first, [self._places[key] for key in keys])

    def _list_files(self, number: int, recipe: Recipe) -> list[int]:
        path, name = (
            self._attempt.folder / _FILE_LIST.format(number=number),
            _SHARDS.format(number=number),
        )
        files = FileList(path, recipe.files, is_resumed=name in self._listed)
        if not self._context.settings.resume:
            files.refuse_added()
        if files.added:
            added = listed(files.added, 5)
            message = f"These files were added to `Shards`, and come in at its next pass: {added}."
            self._context.findings.notice(
                "data", f"{number}/{len(files.order)}", message, stops=False
            )
        self._unwritten.append(files)
        self._listed.add(name)
        return files.order

    def accept_files(self) -> None:
        """Nothing can refuse this launch any more, so the run's lists of files may be changed."""
        while self._unwritten:
            self._attempt.check_lock()
            self._unwritten.pop().write()


def _keys(stream: ShardStream) -> list[Hashable]:
    """`Shards` of the same files are one source in all loops, unless a mix has them twice."""
    seen: collections.Counter[Hashable] = collections.Counter()
    keys: list[Hashable] = []
    for recipe in stream.recipes:
        files = repr([(file.name, file.size) for file in recipe.files]).encode(errors="replace")
        seen[kind := (xxhash.xxh3_64_intdigest(files), bool(recipe.pack))] += 1
        keys.append((kind, seen[kind]))
    return keys
