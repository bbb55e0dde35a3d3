"""`open_run`: reading a run, live or finished, on a disk or in a mirror."""

import functools
import json
import os
from typing import Any

import msgspec

from onward.config.frozen import Config
from onward.config.references import resolve
from onward.config.stored import stored_config
from onward.errors import CheckpointError, listed
from onward.metrics.rows import Row
from onward.rundir.reader import RunReader


class StoredRun:
    """A run's folder, read-only. `open_run` returns it.

    `metrics`, `status` and `checkpoints` are read again each time, so they follow a live run.

    Attributes:
        dir: The run's folder as a path, or its URL as text.
        name: The last part of `dir`.
    """

    def __init__(self, dir: str | os.PathLike[str]) -> None:
        self._reader = RunReader(dir)
        self.dir, self.name = self._reader.dir, self._reader.name

    @functools.cached_property
    def config(self) -> Config:
        """The config as it ran. A secret is `???`, or its reference if that variable is unset."""
        return Config(resolve(stored_config(self.dir), strict=False))

    @property
    def status(self) -> str:
        """One of `running`, `paused`, `crashed`, `finished` and `evaluated`."""
        return self._reader.status

    @property
    def metrics(self) -> list[Row]:
        """The rows of `metrics.jsonl`, such as `{"step": 120, "loss": 0.31}`."""
        return self._reader.metrics

    @property
    def checkpoints(self) -> list[int]:
        """The steps that have a checkpoint, from the oldest."""
        return self._reader.checkpoints

    def journal(self) -> dict[str, Any]:
        """Read `run.json`: the run's identity, its status, and each attempt at it.

        Returns:
            The file's content as plain dicts and lists.
        """
        return dict(json.loads(json.dumps(msgspec.to_builtins(self._reader.read_metadata()))))

    def files(self, folder: str) -> list[str]:
        """List the files under one of the run's folders.

        Args:
            folder: A folder of the run, such as `"media"`.

        Returns:
            Their names, sorted, in the form that `read` takes.
        """
        return self._reader.files(folder)

    def read(self, name: str, start: int = 0) -> bytes:
        """Read one of the run's files.

        Args:
            name: Its path within the run, such as `"log.txt"`.
            start: The first byte to read. A negative number counts from the end.

        Returns:
            The content, which is empty if there is no such file.
        """
        return self._reader.read(name, start)

    def load(self, *, step: int | str | None = None, **objects: Any) -> int:
        """Restore objects in place from a checkpoint. No other rank needs to call.

        Args:
            step: A step's number, `"best"` or `"last"`. By default, what `run.save()` stored after
                the last step, or else the best, or else the last.
                The best gives the weights as they were when they were
                scored, and a number or `"last"` gives them as they were at the end of the step.
            **objects: The objects to restore, each under the name that it was tracked with.

        Returns:
            The step of the checkpoint.

        Raises:
            CheckpointError: There is no such checkpoint, it is damaged, or an object does not fit.
        """
        # These import NumPy, which reading a run's metrics does not need.
        from onward.checkpoints.stages import Saved
        from onward.checkpoints.tracked import Tracked
        from onward.rundir.sources import checkpoint_at

        with checkpoint_at(self.dir, step) as checkpoint:
            if absent := [name for name in objects if name not in checkpoint.result_kinds]:
                raise CheckpointError(
                    f"Step {checkpoint.step} has no {listed(absent)}. "
                    f"It has {listed(checkpoint.result_kinds)}."
                )
            contents = {}
            for name in objects:
                saved = checkpoint.saved_as(name, step)
                contents[name] = Saved.whole(checkpoint, saved), checkpoint.extras_of(saved)
        for name, obj in objects.items():
            files, extras = contents[name]
            Tracked(name, obj).restore(files, extras=extras)
        return checkpoint.step


def open_run(dir: str | os.PathLike[str]) -> StoredRun:
    """Open a run for reading. This is safe while the run is live.

    Args:
        dir: The run's folder, or its URL in a mirror.

    Returns:
        The run's config, status, metrics and checkpoints.

    Raises:
        OnwardError: There is no run there, or its `run.json` is damaged.

    Examples:
        >>> import onward
        >>> with onward.start({"lr": 0.1}, dir="example", framework="none") as run:
        ...     for step in run.steps(steps=2):
        ...         run.log(loss=1 / (step.index + 1))
        >>> stored = open_run("example")
        >>> stored.status, stored.config.lr, stored.metrics[-1]
        ('finished', 0.1, {'step': 2, 'loss': 0.5})
    """
    return StoredRun(dir)
