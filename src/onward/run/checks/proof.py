"""`Proof`: comparing what a resume does again with what the earlier attempts did."""

import logging
from typing import NamedTuple

import numpy as np

from onward.backends.protocol import Array
from onward.checkpoints.manifest import LastStep
from onward.dist import collectives, world
from onward.run.attempt import Attempt
from onward.run.checks import digests
from onward.run.checks.digests import BATCH, CONDITIONS, LOSS, SAMPLES, STEP, WEIGHTS
from onward.run.feed import Feed

logger = logging.getLogger("onward")

_WHAT_PARTED = {
    "samples": "holds other samples than in the last attempt. The loader's `seed`, `shuffle`, "
    "`order` or `weights` has changed.",
    "data": "has the same samples as in the last attempt, but their content differs. The data has "
    "been edited, it is split or drawn at random before `onward.start`, or the dataset has state "
    "that is not tracked.",
    "computation": "has the same batch as in the last attempt, but the computation gives other "
    "bits. Some state was not restored, such as a counter or an attribute that the loop set at an "
    "earlier step; or the script depends on the clock or on an unseeded generator. "
    "`onward check` may find it.",
}


class Parting(NamedTuple):
    """How this attempt differs from the earlier ones."""

    subject: str  # "samples", "data", "computation", or "dataset" for its checksums.
    message: str


def _parting(subject: str, step: int) -> Parting:
    return Parting(subject, f"Step {step} {_WHAT_PARTED[subject]}")


class Proof:
    """All ranks must call each method, and all come to the same verdict.

    The bits are compared only while the conditions are those of the earlier attempt. After any
    difference in them, only the samples are.
    """

    def __init__(self, attempt: Attempt, earlier: Array, *, compares_bits: bool) -> None:
        """`earlier` has the rows of the steps that follow the checkpoint."""
        self._attempt, self._earlier = attempt, earlier
        self._first = int(earlier[0, STEP]) if len(earlier) else 0
        self._compares_bits = compares_bits

    @property
    def steps_with_weights(self) -> list[int]:
        """The steps after which an earlier attempt took a digest of the weights."""
        return list(self._earlier[self._earlier[:, WEIGHTS] > 0, STEP].tolist())

    def compare_only_samples(self) -> None:
        self._compares_bits = False

    def reload(
        self, feed: Feed, last: LastStep, conditions: int, *, may_read: bool
    ) -> Parting | None:
        """Load the checkpoint's last batch again."""
        index, is_comparable = last.step - 1, self._compares_bits and conditions == last.conditions
        if feed.samples_digest(index) != last.samples:
            return self._parted(_parting("samples", last.step))
        if not (is_comparable and may_read) or not feed.step_back():
            if not feed.is_stream:
                self._say(f"step {last.step} has the same samples as in the last attempt")
            return None
        if None in (by_rank := collectives.gather(local := _read(feed, index))):
            return None
        if digests.combined(by_rank) == last.batch:
            self._say(f"the batch of step {last.step} was loaded again, and is the same")
            return None
        return self._data_differs(feed, last.step, local)

    def _data_differs(self, feed: Feed, step: int, local: int | None) -> Parting | None:
        """That is no fault of the resume if the dataset never gives the same batch twice."""
        if feed.is_stream or all(collectives.gather(_read(feed, step - 1) == local)):
            return self._parted(_parting("data", step))
        self._compares_bits = False
        self._say("only samples can be compared, since the dataset does not repeat itself")
        return None

    def compare(self, rows: Array, local: Array, feed: Feed, *, may_read: bool) -> Parting | None:
        """Compare the steps since the last sync point. `local` has this rank's own digests."""
        count = min(len(rows), len(self._earlier))
        if not count or rows[0, STEP] != self._earlier[0, STEP]:  # A `break` leaves no digests.
            return None
        now, before, self._earlier = rows[:count], self._earlier[:count], self._earlier[count:]
        if (now[:, CONDITIONS] != before[:, CONDITIONS]).any() or not now[:, CONDITIONS].all():
            self._compares_bits = False
        differs = (now != before) & (now > 0) & (before > 0)
        columns = [SAMPLES, BATCH, LOSS, WEIGHTS] if self._compares_bits else [SAMPLES]
        for row, column in np.argwhere(differs[:, columns])[:1]:
            step = int(now[row, STEP])
            if columns[column] == SAMPLES:
                return self._parted(_parting("samples", step))
            if columns[column] != BATCH:
                return self._parted(_parting("computation", step))
            if not may_read:
                return self._parted(_parting("data", step))
            return self._data_differs(feed, step, int(local[row, BATCH]))
        last = int(now[-1, STEP])
        steps = f"step {last}" if last == self._first else f"steps {self._first} to {last}"
        how = (
            "the last attempt bit for bit" if self._compares_bits else "the last attempt's samples"
        )
        if self._compares_bits or feed.samples_of(last - 1) is not None:
            self._say(f"{steps} repeated {how}", is_final=not len(self._earlier))
        return None

    def _parted(self, parting: Parting) -> Parting:
        self._earlier = digests.NO_ROWS
        verdict = parting.message.partition(". ")[0]
        self._attempt.record_verdict(verdict[0].lower() + verdict[1:], write=True)
        return parting

    def _say(self, verdict: str, *, is_final: bool = True) -> None:
        self._attempt.record_verdict(verdict, write=is_final)
        if is_final and world.is_main():
            logger.info("%s.", verdict[0].upper() + verdict[1:])


def _read(feed: Feed, index: int) -> int | None:
    """The digest of this rank's part of a finished step, or None if its data is not there."""
    try:
        return digests.batch_digest(feed.reread(index))
    except Exception:
        if feed.is_stream:  # It would now stand before a step that is finished.
            raise
        return None
