"""`Streams`: the iterable datasets that a run trains on, whose positions it tracks."""

from typing import Any

from onward.data.loader import Loader, reader_of
from onward.data.stream import Stream
from onward.errors import OnwardError
from onward.run.resume import Resume

_TRACKED_AS = "_stream{number}"  # Checkpoints have files of this name.


class Streams:
    def __init__(self, resume: Resume) -> None:
        self._resume = resume
        self._streams: list[Stream] = []

    @property
    def datasets(self) -> list[Any]:
        return [stream.dataset for stream in self._streams]

    def is_trained_on(self, dataset: Any) -> bool:
        return any(stream.dataset is dataset for stream in self._streams)

    def track(self, loader: Loader | None) -> None:
        """If the loader reads a stream that no earlier loop has read, track its position."""
        stream = None if loader is None else reader_of(loader).stream
        if stream is None or stream in self._streams:
            return
        if self.is_trained_on(stream.dataset):
            raise OnwardError(
                "An earlier loop has read this stream through another Loader, whose position "
                "this one does not have. Use that Loader again, or a new dataset object."
            )
        self._streams.append(stream)
        self._resume.track({_TRACKED_AS.format(number=len(self._streams)): stream.position})
