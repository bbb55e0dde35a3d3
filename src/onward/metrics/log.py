"""`Log`, which takes named values, and `MetricLog`, which is a `Log` for a loop without a run."""

import logging
import os
from collections.abc import Mapping
from typing import Any

from onward import at_exit, files
from onward.dist import mesh, world
from onward.dist.collectives import Exchange
from onward.errors import OnwardError
from onward.logs.handler import Logs
from onward.metrics.columns import Declared
from onward.metrics.entries import EntryBuffer, in_order, rows_of
from onward.metrics.services import Services
from onward.metrics.writer import MetricsWriter, Tracker

logger = logging.getLogger("onward")


class Log:
    """Takes named values, and averages them for each step. `run.log` is one."""

    def __init__(
        self, entries: EntryBuffer, writer: MetricsWriter, services: Services | None = None
    ) -> None:
        self._entries, self._writer, self._services = entries, writer, services

    def __call__(
        self, mapping: Mapping[str, Any] | None = None, /, *, weight: Any = None, **named: Any
    ) -> None:
        """Log values for the current step. This never waits for the device or for another rank.

        The values of one step are averaged by name over all calls and all ranks. Ranks may log
        different names.

        Args:
            mapping: Values by name. A nested mapping gives names such as `loss/box`.
            weight: The weight of these values in the mean. By default it is the number of samples
                in a micro-batch of a run, and 1 anywhere else.
            **named: More values. Each is a number, a tensor with one element, or text. A value of
                None is left out.

        Raises:
            OnwardError: A value is not one number or text, or its name is `step`.
        """
        self._entries.add(mapping, weight, named)

    def sum(self, mapping: Mapping[str, Any] | None = None, /, **named: Any) -> None:
        """Log counts, which are added up over a step's calls, micro-batches and ranks.

        A run also records their rates: `run.log.sum(tokens=x.numel())` gives tokens a second.

        Args:
            mapping: Counts by name.
            **named: More counts. Each is a number, or a tensor with one element.

        Examples:
            >>> with MetricLog(every=1) as log:
            ...     log.sum(tokens=300)
            ...     log.sum(tokens=212)
            ...     log.commit()
            step 1  tokens 512
        """
        self._entries.add_sum(mapping, named)

    @property
    def step(self) -> int:
        """The step that values now count for. It counts from 1, as in the file."""
        return self._entries.current_step()

    @property
    def latest(self) -> dict[str, Any]:
        """The mean of each name over the steps between the last two flushes."""
        return self._writer.latest

    def declare(self, columns: Declared) -> None:
        """Choose what the screen shows first, and in which format.

        Args:
            columns: The names, or a mapping from each name to a format such as `":3.4f"`. A name
                that is logged and not declared, or the reverse, is reported once.
        """
        self._writer.declare(columns)

    def forward_to(self, tracker: Tracker | str, /, **options: Any) -> None:
        """Hand the rows to a tracker. Only rank 0 does so, and any rank may call.

        If the tracker raises, that is reported once, and training goes on.

        Args:
            tracker: `"wandb"` or `"mlflow"`, which keep one run there through all resumes, with
                each row once. Or a function, which is called as `tracker(step, values)` for each
                row. After a crash, a function gets the steps since the checkpoint again.
            **options: For Weights & Biases, the keywords of `wandb.init`. For MLflow, `experiment`,
                `tracking_uri`, `name` and `tags`.

        Raises:
            OnwardError: The tracker is not known or not installed, or this log has no run.
        """
        if callable(tracker) and not options:
            self._writer.add_tracker(tracker)
        elif self._services is None or not isinstance(tracker, str):
            raise OnwardError(
                "`forward_to` takes a function alone. In a run, it also takes the name of a "
                'service and its options: `run.log.forward_to("wandb", project="mine")`.'
            )
        else:
            self._services.add(tracker, options)


class MetricLog(Log):
    """Named values by step, for a loop that has no run.

    Call it any number of times in a step, then call `commit`. Each step becomes a line of a JSON
    Lines file, and the screen gets the means since the last flush.

    Args:
        path: The file, which rank 0 writes. An existing file is appended to.
        columns: The names to show, or a mapping from each name to a format such as `":3.4f"`.
        every: The number of steps between flushes. A flush takes one exchange between the ranks.
        step: The number of steps that are already finished, to go on counting from.

    Examples:
        >>> with MetricLog(every=2) as log:
        ...     for loss in (0.5, 0.25):
        ...         log(loss=loss)
        ...         log.commit()
        step 2  loss 0.375
    """

    def __init__(
        self,
        path: str | os.PathLike[str] | None = None,
        *,
        columns: Declared = None,
        every: int = 50,
        step: int = 0,
    ) -> None:
        if not isinstance(every, int) or every < 1:
            raise OnwardError(f"`every` is {every!r}. It must be a number of steps, 1 or more.")
        super().__init__(EntryBuffer(lambda: self._finished + 1), MetricsWriter(columns))
        self._finished, self._every = step, every
        self._exchange = Exchange()
        self._writer.open(None if path is None else files.local(path, "MetricLog"))
        if path is not None:
            at_exit.register(self._at_exit)

    def commit(self) -> None:
        """End the step. All ranks must call, whether they logged anything or not."""
        self._finished += 1
        if self._finished % self._every == 0:
            self.flush()

    def flush(self) -> None:
        """Write and show the values that are waiting. All ranks must call."""
        local = self._entries.drain()
        entries = in_order(self._exchange(local), mesh.current().data_ranks)
        self._writer.write(rows_of(entries))
        if entries:
            line = f"step {entries[-1][0]}  {self._writer.summarize(entries, local)}"
            if Logs.active is not None:
                logger.info("%s", line, stacklevel=2)
            elif world.is_main():
                print(line)

    def close(self) -> None:
        """Flush for the last time, as leaving `with` does. All ranks must call."""
        at_exit.unregister(self._at_exit)
        self.flush()

    def _at_exit(self) -> None:
        if not world.is_distributed():
            self.flush()

    def __enter__(self) -> "MetricLog":
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        # After an error on one rank, a flush would wait for ranks that never come.
        if kind is None or not world.is_distributed():
            self.close()
