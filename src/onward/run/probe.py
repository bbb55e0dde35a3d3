"""What `onward check` and `onward replay` ask a run to tell them, through a scratch folder."""

import json
import os
from pathlib import Path
from typing import Any

import msgspec

from onward import launcher, user_code
from onward.checkpoints.manifest import LoopPlan
from onward.data.source import unwrapped
from onward.dist import collectives, mesh, world
from onward.metrics.entries import in_order
from onward.run.checks.untracked_state import UntrackedState
from onward.run.context import Context
from onward.run.feed import Feed


class ProbeRequest(msgspec.Struct, frozen=True):
    """The command passes this in an environment variable. Steps are counted from 0."""

    folder: str  # Where the answers go.
    survey: list[int] = []  # The steps before which to describe the untracked variables.
    describe: int | None = None  # The step whose samples and logged values are wanted.
    debug: bool = False  # Stop in the debugger before that step.
    each: bool = False  # Give each sample a micro-batch of its own.
    weights: list[int] = []  # Take a digest of the weights when so many steps are finished.


class Probe:
    def __init__(self, request: ProbeRequest, context: Context, untracked: UntrackedState) -> None:
        self._request, self._context, self._untracked = request, context, untracked

    @classmethod
    def if_requested(cls, context: Context, untracked: UntrackedState) -> "Probe | None":
        text = os.environ.get(launcher.PROBE)
        return (
            cls(msgspec.json.decode(text, type=ProbeRequest), context, untracked) if text else None
        )

    @property
    def steps_with_weights(self) -> list[int]:
        return self._request.weights

    def _answer(self, name: str, content: Any) -> None:
        Path(self._request.folder, f"{name}.json").write_text(json.dumps(content))

    def adjusted(self, plan: LoopPlan) -> LoopPlan:
        if self._request.each and plan.data:
            return msgspec.structs.replace(plan, micro_batches=[1] * sum(plan.micro_batches))
        return plan

    def before(self, index: int) -> None:
        if index in self._request.survey:
            survey = self._untracked.survey()
            found = (each for each in survey.untracked if each.name not in survey.code.targets)
            described = {each.name: (each.kind, repr(survey.signature(each))) for each in found}
            self._answer(f"survey-{index}-{world.rank()}", described)
        if index == self._request.describe and self._request.debug:
            import pdb

            class AtNextLine(pdb.Pdb):
                # At the next instruction, the `for` would not have assigned the new step yet.
                set_stepinstr = pdb.Pdb.set_step

            AtNextLine(nosigint=True, skip=["onward.*"]).set_trace(user_code.frames()[0])

    def after(self, index: int, feed: Feed) -> None:
        if index != self._request.describe:
            return
        entries = in_order(
            collectives.gather(self._context.entries.peek()), mesh.current().data_ranks
        )
        samples = feed.samples_of(index)
        kept = unwrapped(feed.loader.dataset)[1] if samples and feed.loader else None
        if world.is_main():
            under = None if kept is None or samples is None else kept[samples].tolist()
            answer = {"samples": samples, "under_subset": under, "sizes": feed.layout(index).sizes}
            self._answer("step", {**answer, "entries": entries})
