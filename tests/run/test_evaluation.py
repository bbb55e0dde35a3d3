import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

import onward
from onward import dist

import toys
from processes import launch


def evaluating(kit, count):
    x, _ = toys.arrays(count)
    with onward.start(dir="run") as run:
        model = run.parallel(kit.net())
        run.track(model=model)
        loader = onward.Loader((x, np.arange(count)), 50, drop_last=True)
        with run.evaluate("test", loader) as evaluation:
            for xs, numbers in evaluation:
                assert not model.training
                evaluation.log(number=kit.array(numbers).mean(), **{f"rank{dist.rank()}": 1})
                evaluation.collect(
                    logits=model(xs), numbers=numbers, names=[str(n) for n in numbers.tolist()]
                )
        assert model.training
    model.eval()
    results = evaluation.results
    np.testing.assert_allclose(
        kit.array(results.pop("logits")), kit.array(model(kit.tensor(x))), atol=1e-5
    )
    return results | {"numbers": results["numbers"].tolist()}


@pytest.mark.parametrize(("count", "ranks"), [(359, 1), (359, 2), (359, 3), (1, 2)])
def test_each_sample_is_counted_once_and_collected_in_order(framework, count, ranks):
    means = {
        "number": pytest.approx((count - 1) / 2),
        **{f"rank{n}": 1 for n in range(min(count, ranks))},
    }
    expected = means | {"numbers": list(range(count)), "names": [str(n) for n in range(count)]}
    assert launch(evaluating, ranks, framework, count=count).results() == [expected] * ranks
    assert onward.open_run("run").metrics == [
        {"step": 0, **{f"test/{k}": v for k, v in means.items()}}
    ]


def test_layers_go_back_to_the_modes_they_had(kit):
    with onward.start(dir="run") as run:
        model = run.parallel(kit.net())
        model[1].eval()
        with run.evaluate("test", onward.Loader(toys.arrays(), 50)) as evaluation:
            [output] = [model(x) for x, _ in evaluation]
    assert [layer.training for layer in model] == [True, False, True, True, True]
    assert not output.requires_grad


def with_torchmetrics(scores, labels):
    from torchmetrics.classification import BinaryAUROC

    metric = BinaryAUROC()
    with (
        onward.start(dir="run") as run,
        run.evaluate("test", onward.Loader((scores, labels), 8)) as evaluation,
    ):
        for batch in evaluation:
            metric.update(*batch)
        evaluation.log(auc=metric.compute())
    return evaluation.results["auc"]


def test_torchmetrics_sees_each_sample_once():
    rng = np.random.default_rng(0)
    scores, labels = rng.random(37), rng.integers(2, size=37)
    results = launch(with_torchmetrics, 2, scores=scores, labels=labels).results()
    assert results == [pytest.approx(roc_auc_score(labels, scores))] * 2


def counting_batches():
    with onward.start(dir="run") as run, run.evaluate("test", onward.Loader(range(5), 64)) as test:
        return sum(1 for _ in test)


def test_each_rank_gets_a_batch_of_a_small_set():
    assert all(launch(counting_batches, 3).results())
