"""Iterable datasets resume from any step, on any number of ranks."""

import ast
import contextlib
import os
import random

import pytest

import onward
from onward import OnwardError, dist

from processes import launch
from resuming import moved


def streaming(kit, stateful, workers=0, sharded=False, declared=None, **settings):
    class Shuffled:
        def __iter__(self):
            for n in random.sample(range(17), 17):
                yield (n + 100 * dist.rank() * sharded, round(random.random(), 3))

    class Stateful:
        at = 0

        def __iter__(self):
            while self.at < 17:
                self.at += 1
                with open("read", "a") as file:
                    file.write(".")
                yield (self.at - 1 + 100 * dist.rank() * sharded, round(random.random(), 3))
            self.at = 0

        def state_dict(self):
            return {"at": self.at}

        def load_state_dict(self, state):
            self.at = state["at"]

    options = {"num_workers": workers, "sharded": sharded if declared is None else declared}
    with onward.start(**{"dir": "run", **settings}) as run:
        loader = onward.Loader(
            Stateful() if stateful else Shuffled(),
            6,
            micro_batch_size=2,
            collate_fn=list,
            **options,
        )
        for step in run.steps(loader, steps=8):
            run.log(samples=str([n for own in dist.gather([*step]) for part in own for n in part]))
    return [row["samples"] for row in onward.open_run(run.dir).metrics]


@pytest.mark.parametrize("stateful", [True, False])
@pytest.mark.parametrize("workers", [0, 2])
def test_a_stream_resumes_from_every_step(kit, stateful, workers):
    unbroken = streaming(kit, stateful, dir="unbroken")
    for step in range(1, 8):
        with pytest.raises(SystemExit):
            streaming(kit, stateful, workers, stop_at=step)
    assert streaming(kit, stateful, workers) == unbroken
    assert sorted(n for row in unbroken for n, _ in ast.literal_eval(row))[:2] == [0, 0]
    # Each of the two runs reads 48 samples, and each resume reads its last batch of 6 again.
    assert not stateful or workers or os.path.getsize("read") == 2 * 48 + 7 * 6


def test_a_stream_changes_ranks_unless_it_shards_itself():
    for stateful in (True, False):
        options = {"stateful": stateful, "fresh": True}
        unbroken = moved(streaming, [(1, None)], dir="unbroken", **options)
        assert (
            moved(streaming, [(2, 4), (3, None)], dir=f"run{stateful}", stateful=stateful)
            == unbroken
        )
    options = {"stateful": True, "sharded": True}
    assert moved(streaming, [(2, 4), (2, None)], **options) == moved(
        streaming, [(2, None)], dir="own", **options
    )
    assert (
        "which the stream shards by, was 2 and is now 3"
        in launch(streaming, 3, **options).wait().output
    )
    assert (
        "pass `sharded=True`"
        in launch(streaming, 2, dir="a", declared=False, **options).wait().output
    )
    assert (
        "all ranks read the same"
        in launch(streaming, 2, dir="b", declared=True, stateful=True).wait().output
    )


def evaluating_a_stream():
    class Numbers:
        def __iter__(self):
            return iter(range(11))

    with (
        onward.start(dir="run") as run,
        run.evaluate("test", onward.Loader(Numbers(), 4)) as evaluation,
    ):
        for numbers in evaluation:
            evaluation.collect(numbers=numbers)
    return evaluation.results["numbers"].tolist(), [
        batch.tolist() for batch in onward.Loader(Numbers(), 4)
    ]


def test_a_stream_is_evaluated_once_and_shared_in_plain_iteration():
    everything = list(range(11))
    assert launch(evaluating_a_stream, 2).results() == [
        (everything, [[0, 1], [4, 5]]),
        (everything, [[2, 3], [6, 7]]),
    ]


class ShuffledInPlace:
    def __init__(self):
        self.numbers = list(range(10))

    def __iter__(self):
        random.shuffle(self.numbers)
        yield from self.numbers


def with_a_shuffle_buffer():
    table = pytest.importorskip("datasets").Dataset.from_dict({"x": list(range(30))})
    return table.to_iterable_dataset(num_shards=3).shuffle(seed=0, buffer_size=10)


@pytest.mark.parametrize("make", [ShuffledInPlace, with_a_shuffle_buffer])
@pytest.mark.parametrize("workers", [0, 1])
def test_a_stream_with_state_that_it_does_not_tell_resumes_by_replay(torch_kit, make, workers):
    workers_at_any_time = workers

    def script(workers, **settings):
        with contextlib.suppress(SystemExit), onward.start(**settings) as run:
            loader = onward.Loader(make(), 4, num_workers=workers, collate_fn=str)
            for total in (4, 10):
                for step in run.steps(loader, steps=total):
                    run.log(samples="".join(step))
                if hasattr(loader.dataset, "numbers") and not workers_at_any_time:
                    loader.dataset.numbers = loader.dataset.numbers[:7]
            with pytest.raises(OnwardError, match="second dataset object"):
                run.evaluate("train", loader)
        return onward.open_run(run.dir).metrics

    for step in (3, 4, 6, None):
        rows = script(workers, dir="run", stop_at=step)
    assert (rows, len(rows)) == (script(0, dir="unbroken"), 10)
