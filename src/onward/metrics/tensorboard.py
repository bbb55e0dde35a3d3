"""A tracker that writes TensorBoard's event files."""

import time
from pathlib import Path
from typing import Any

from onward.errors import OnwardError


class TensorBoard:
    def __init__(self, folder: Path, first_step: int) -> None:
        """TensorBoard will hide what earlier attempts wrote for `first_step` and later steps."""
        try:
            from tensorboardX.event_file_writer import EventsWriter
            from tensorboardX.proto import event_pb2
        except ImportError:
            raise OnwardError("The `tensorboard` setting needs tensorboardX. Install it.") from None
        folder.mkdir(exist_ok=True)
        self._event = event_pb2.Event
        # `SummaryWriter` queues its events, so a kill could lose those of steps that a checkpoint
        # already covers. This writer has no queue.
        self._file = EventsWriter(str(folder / "events"), f".{time.time_ns()}")
        # TensorBoard ignores the first START that it reads, so every attempt writes one.
        restart = event_pb2.SessionLog(status=event_pb2.SessionLog.START)
        self._file.write_event(
            self._event(wall_time=time.time(), step=first_step, session_log=restart)
        )

    def __call__(self, step: int, values: dict[str, Any]) -> None:
        event = self._event(wall_time=time.time(), step=step)
        for name, value in values.items():
            if not isinstance(value, str):
                event.summary.value.add(tag=name, simple_value=value)
        self._file.write_event(event)
        self._file.flush()

    def close(self) -> None:
        self._file.close()
