"""What `onward check` and `onward replay` ask a run to tell them, through a scratch folder."""

import json
import os
import sys
from pathlib import Path
from types import FrameType
from typing import Any

from onward import launcher, user_code
from onward.checkpoints.tracked_state import Keeper
from onward.data.loader import Loader
from onward.data.source import unwrapped
from onward.dist import collectives, world
from onward.metrics.entries import in_order
from onward.run.context import Context
from onward.run.plan import Phase
from onward.run.untracked_state import survey


class Probe:
    """The request has a `folder` for the answers, and any of these, with steps counted from 0.

    `survey`: the steps before which to describe the script's untracked variables.
    `describe`: the step whose samples and logged values to write down.
    `debug`: stop in the debugger before that step. `each`: give each sample its own micro-batch.
    """

    def __init__(self, request: dict[str, Any], context: Context, keeper: Keeper) -> None:
        self._request, self._context, self._keeper = request, context, keeper

    @classmethod
    def asked_for(cls, context: Context, keeper: Keeper) -> "Probe | None":
        request = os.environ.get(launcher.PROBE)
        return cls(json.loads(request), context, keeper) if request else None

    def _answer(self, name: str, content: Any) -> None:
        Path(self._request["folder"], f"{name}.json").write_text(json.dumps(content))

    def adjust(self, phase: Phase) -> None:
        if self._request.get("each") and phase.data:
            phase.micro_batches = [1] * sum(phase.micro_batches)

    def before(self, step: int) -> None:
        if step in self._request.get("survey", ()):
            tracked = [each.obj for each in self._keeper.objects.values()]
            self._answer(f"survey-{step}-{world.rank()}", survey(_own_frames(), tracked))
        if step == self._request.get("describe") and self._request.get("debug"):
            import pdb

            pdb.Pdb(nosigint=True, skip=["onward.*"]).set_trace(_own_frames()[0])

    def after(self, step: int, loader: Loader | None, phase: Phase) -> None:
        if step != self._request.get("describe"):
            return
        entries = in_order(collectives.gather(self._context.log.peek()))
        samples = phase.samples_of(loader, step)
        kept = unwrapped(loader.dataset)[1] if samples and loader else None
        if world.is_main():
            under = None if kept is None or samples is None else kept[samples].tolist()
            answer = {"samples": samples, "under_subset": under, "sizes": phase.micro_batches}
            self._answer("step", {**answer, "entries": entries})


def _own_frames() -> list[FrameType]:
    """The frames of the user's code, from the innermost."""
    frames = []
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if not user_code.is_library(frame.f_code.co_filename):
            frames.append(frame)
        frame = frame.f_back
    return frames
