"""Datasets that own generators, are changed in the loop, or drop samples; and loaders in pairs."""

import random
import types

import numpy as np
import pytest

import onward
from onward import Loader, OnwardError

import toys
from resuming import resumed


class Stateful:
    def __init__(self, generators=()):
        self.transform = types.SimpleNamespace(size=1, generators=generators)
        self.epoch, self.offsets = None, np.zeros(8)

    def __len__(self):
        return 8

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __getitem__(self, index):
        draws = [each.random() for each in self.transform.generators]
        return self.epoch, self.transform.size, float(self.offsets[index]), *draws


def batches(dataset, workers, change=lambda step: None, **settings):
    with onward.start(**settings) as run:
        run.track(seen=(seen := []))
        for step in run.steps(Loader(dataset, 4, num_workers=workers, collate_fn=list), epochs=3):
            change(step)
            seen += [sample for batch in step for sample in batch]
        return seen


def test_a_datasets_own_generators_are_seeded_for_each_micro_batch(kit):
    def unseeded():
        return Stateful([np.random.default_rng(), np.random.RandomState(), random.Random()])

    unbroken = batches(unseeded(), 0, dir="unbroken")
    assert resumed(lambda **settings: batches(unseeded(), 2, **settings), stop_at=3) == unbroken
    assert len({draw for sample in unbroken for draw in sample[3:]}) == 24 * 3


def test_a_generator_that_the_script_shares_with_a_dataset_is_left_as_it_was(torch_kit):
    class Drawing(Stateful):
        def __getitem__(self, index):
            return torch_kit.lib.rand(1, generator=self.transform.generators[0]).item()

    generator = torch_kit.lib.Generator().manual_seed(3)
    before = generator.get_state()
    assert len(set(batches(Drawing([generator]), 0, dir="run"))) == 24
    assert generator.get_state().equal(before)


@pytest.mark.parametrize("workers", [0, 2])
def test_set_epoch_and_other_changes_reach_the_dataset_and_survive_a_resume(kit, workers):
    def train(**settings):
        dataset = Stateful()

        def change(step):
            dataset.transform.size = 2.0 if step.index >= 3 else 1.0

        return [sample[:2] for sample in batches(dataset, workers, change, **settings)[::4]]

    assert resumed(train, stop_at=5) == [(0, 1), (0, 1), (1, 1), (1, 2), (2, 2), (2, 2)]


def test_a_write_into_an_array_that_workers_would_miss_is_refused(kit):
    def train(workers):
        dataset = Stateful()
        dataset.labels = dataset.offsets
        return batches(
            dataset, workers, lambda step: dataset.labels.fill(step.index), dir=f"run{workers}"
        )

    assert train(0)[-1][2] == 5
    with pytest.raises(OnwardError, match="workers go on with the copy"):
        train(2)


@pytest.mark.parametrize("slot", ["__dict__", "size"])
def test_a_plain_pass_sees_a_change_since_the_last_one(kit, slot):
    class Sized:
        __slots__ = (slot,)

        def __len__(self):
            return 2

        def __getitem__(self, index):
            return self.size

    dataset = Sized()
    loader, sizes = Loader(dataset, 2, num_workers=1, collate_fn=list), []
    for dataset.size in (1, 2):
        sizes += loader
    assert sizes == [[1, 1], [2, 2]]


def dropping(kit, over, micro_batch_size=4):
    x, y = toys.arrays(8)
    samples = [None, None, None, *zip(x[3:], y[3:], strict=True)]

    def collate(some):
        return [kit.tensor(np.stack(part)) for part in zip(*filter(None, some), strict=True)]

    with onward.start(dir="run", fresh=True) as run:
        run.track(model=(model := run.parallel(kit.net(norm=False, dropout=0))))
        loader = Loader(
            samples, 8, micro_batch_size=micro_batch_size, shuffle=False, collate_fn=collate
        )
        (expected := kit.loss(model, kit.tensor(x[3:]), kit.tensor(y[3:]))).backward()
        plain = kit.gradients(model)
        model.zero_grad() if kit.is_torch else model.clear_gradients(False)
        for step in run.steps(loader, steps=1):
            for batch in step:
                run.log(loss=(loss := kit.loss(model, *batch)))
                if over:
                    step.backward(loss * len(batch[0]), over=step.sum(lambda batch: len(batch[0])))
                else:
                    step.backward(loss)
        with run.evaluate("test", loader) as evaluation:
            for batch in evaluation:
                evaluation.log(loss=kit.loss(model, *batch))
                evaluation.collect(y=batch[1])
    means = [onward.open_run("run").metrics[0]["loss"], evaluation.results["loss"]]
    assert means == pytest.approx([expected.item()] * 2, rel=1e-5)
    assert evaluation.results["y"].tolist() == y[3:].tolist()
    np.testing.assert_allclose(kit.gradients(model)["0.bias"], plain["0.bias"], atol=1e-6)


def test_dropped_samples_give_the_means_and_gradients_of_those_left_or_are_refused(kit):
    dropping(kit, over=True)
    dropping(kit, over=False, micro_batch_size=None)
    with pytest.raises(OnwardError, match="dropped unreadable samples.*over="):
        dropping(kit, over=False)


@pytest.mark.parametrize(
    "collate", [lambda some: np.repeat(some, 3), lambda some: np.array(some[:1])]
)
def test_crops_and_packing_keep_their_weights(collate):
    with onward.start(dir="run", framework="none") as run:
        loader = Loader([1, 1, 1, 5], 4, micro_batch_size=3, shuffle=False, collate_fn=collate)
        for step in run.steps(loader, steps=1):
            for batch in step:
                run.log(mean=batch.mean())
    assert onward.open_run("run").metrics == [{"step": 1, "mean": 2}]


def side_by_side(**seed):
    with onward.start(dir="run", fresh=True, framework="none") as run:
        run.track(other=(other := onward.cycle(Loader(np.arange(100, 140), 4, **seed))))
        return [
            (next(other) - x).tolist()
            for s in run.steps(Loader(np.arange(40), 4), steps=3)
            for x in s
        ]


def test_two_loaders_of_equal_length_are_refused_until_a_seed_says_what_is_meant():
    with pytest.raises(OnwardError, match="side by side"):
        side_by_side()
    with pytest.raises(OnwardError, match="side by side"):
        list(zip(Loader(range(40), 4), Loader(range(100, 140), 4), strict=True))
    assert side_by_side(seed=0) == [[100] * 4] * 3
    assert side_by_side(seed=1) != [[100] * 4] * 3
    assert sum(len(list(Loader(range(start, start + 40), 4))) for start in (0, 100)) == 20


@pytest.mark.parametrize("stop_at", [3, 5])
def test_an_iterator_that_was_made_before_track_follows_the_restored_position(stop_at):
    def train(**settings):
        with onward.start(framework="none", **settings) as run:
            loader, seen = Loader(np.arange(10), 2), []
            batches = iter(loader)
            run.track(loader=loader, seen=seen)
            for _ in run.steps(steps=12):
                if (batch := next(batches, None)) is None:
                    batch = next(batches := iter(loader))
                seen.append(batch.tolist())
            return seen

    assert resumed(train, stop_at) == train(dir="unbroken")


def test_a_dataset_class_may_be_named_mix():
    mix = type("Mix", (Stateful,), {})()
    assert len(batches(mix, 0, dir="run", framework="none")) == 24
