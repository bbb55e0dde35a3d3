"""`Evaluator`: starting a run's evaluations, and logging their results."""

import logging
import weakref
from typing import Any

from onward.data.loader import Loader
from onward.data.own_loader import own_loader
from onward.data.to_evaluate import loader_to_evaluate
from onward.dist import world
from onward.errors import OnwardError
from onward.run.evaluation import Evaluation, Results
from onward.run.loop import InStep, Loop, Waiting
from onward.run.micro_batches import MicroBatches, StepState
from onward.run.parts import Parts
from onward.run.resume import Mode

logger = logging.getLogger("onward")


class Evaluator:
    def __init__(self, parts: Parts, loop: Loop) -> None:
        self._parts, self._context, self._loop = parts, parts.context, loop
        self._loaders: weakref.WeakSet[Loader] = weakref.WeakSet()

    def begin(self, name: str, loader: Any) -> Evaluation:
        step = self._loop.state
        if isinstance(name, str) and (own := own_loader(loader)):
            loader = loader_to_evaluate(own, self._context.seeder)
        if not isinstance(name, str) or not isinstance(loader, Loader):
            raise OnwardError(
                "`run.evaluate` takes a name and a DataLoader or a `Loader`, in that order."
            )
        if isinstance(step, MicroBatches) and step.state is StepState.IN_MICRO_BATCH:
            raise OnwardError(
                "`run.evaluate` was called inside the micro-batch loop. Call it after that loop."
            )
        if self._parts.streams.is_trained_on(loader.dataset):
            raise OnwardError(
                "This is the stream that is being trained on, and an evaluation could move its "
                "position. Make a second dataset object to evaluate."
            )
        if not isinstance(step, InStep):
            self.end_workers()
        self._loaders.add(loader)
        if self._parts.resume.mode is not Mode.CATCHING_UP:
            self._parts.meshing.before_use()
        return Evaluation(
            self._context, name, loader, self._parts.tracked.models(), self._log_results
        )

    def end_workers(self) -> None:
        """Workers hold a copy of their dataset, which the script may change between loops."""
        for loader in self._loaders:
            loader.close()

    def _log_results(self, name: str, results: Results) -> Results:
        """Return the means for the script: these or, while it catches up, the first attempt's."""
        position, mode, state = self._context.position, self._parts.resume.mode, self._loop.state
        catching_up = mode is Mode.CATCHING_UP
        if not isinstance(state, InStep) and mode is not Mode.EVALUATING:
            loops = position.loops_entered
            first = self._parts.reporter.remember_results(
                loops, name, results, catching_up=catching_up
            )
            if first is not None:
                return first
        row = {f"{name}/{key}": value for key, value in results.items()}
        if world.is_main():
            self._context.entries.add_row(row)
            if row:
                logger.info("step %d  %s", position.current_step(), self._parts.reporter.line(row))
        if isinstance(state, InStep):
            self._parts.coordinator.note_evaluation()
            if (rule := self._parts.writer.rule) and rule.name in row:
                self._parts.writer.note_scored(position.current_step(), row[rule.name])
        elif state is None or isinstance(state, Waiting):
            self._parts.committer.flush_outside_loop(catching_up=catching_up)
        return results
