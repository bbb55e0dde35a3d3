"""`DatasetCheck`: whether a loop's dataset is the same as before, within and between attempts."""

from typing import Any

from onward import object_graph
from onward.data.content import Content, content_of
from onward.run.checks.findings import Findings
from onward.run.checks.proof import Parting
from onward.run.feed import Feed

_NO_CONTENT = Content("", "")


class DatasetCheck:
    """One for each loop.

    Attributes:
        contents: The dataset's checksums when the loop began, and at the latest look.
    """

    def __init__(self, feed: Feed, findings: Findings) -> None:
        self._feed, self._findings = feed, findings
        self.contents = [self._content()] * 2

    def _content(self) -> Content:
        dataset = self._feed.dataset
        return _NO_CONTENT if dataset is None else content_of(dataset)

    @property
    def is_fixed(self) -> bool:
        return self._feed.data_is_fixed and self.contents[0] == self.contents[1]

    def uses_any(self, objects: list[Any]) -> bool:
        """Whether reading a batch may read or change one of these objects."""
        if self._feed.reader is None or self._feed.loader is None:
            return False
        held = object_graph.reachable([*self._feed.reader.users_objects, self._feed.loader.dataset])
        return not set(map(id, held)).isdisjoint(map(id, object_graph.reachable(objects, 1)))

    def compare(self, saved: list[tuple[str, str]], *, with_floats: bool) -> Parting | None:
        """A tracked dataset is as it was at the checkpoint, and another as the loop found it."""
        count = 2 if with_floats else 1
        if any(tuple(each[:count]) == self.contents[0][:count] for each in saved):
            return None
        return Parting(
            "dataset",
            "The dataset's labels or arrays are not those of the last attempt. They have been "
            "edited, or they are drawn at random before `onward.start`.",
        )

    def look(self) -> None:
        """Notice a change that the workers cannot be given."""
        feed = self._feed
        self.contents[1] = self._content()
        if feed.reader is None or not feed.reader.num_workers or self.is_fixed:
            return
        if feed.is_stream or feed.data_is_fixed:
            self._findings.notice(
                "dataset",
                "workers",
                "The loop changes the training data in place, but the workers go on with the copy "
                "that they started with. Use `num_workers=0`, or change it between two loops.",
            )
