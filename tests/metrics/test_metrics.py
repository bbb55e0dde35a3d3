import json
import math
import tracemalloc
import weakref
from pathlib import Path

import numpy as np
import pytest
from sklearn.metrics import top_k_accuracy_score

import onward
from onward import Meter, MetricLog, OnwardError, accuracy, dist

from processes import launch


def rows(path="m.jsonl"):
    return [
        json.loads(line, parse_constant=pytest.fail) for line in Path(path).read_text().splitlines()
    ]


def test_a_meter_keeps_no_graph_and_is_exact_for_bfloat16(kit):
    meter, weight = Meter(), kit.tensor([1.0], grad=True)
    loss = (weight * 1).sum()
    meter.update(loss)
    gone = weakref.ref(loss)
    del loss
    assert gone() is None
    one = kit.tensor(1.0, "bfloat16")
    tracemalloc.start()
    for _ in range(10_000):
        meter.update((weight * 1).sum())
    for _ in range(1000):
        meter.update(one, n=kit.tensor(3))
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert (meter.mean, meter.sum, meter.count) == (1, 13_001, 13_001)
    assert held < 20 * 11_000


def test_an_empty_meter_has_no_mean():
    meter = Meter()
    meter.update(math.nan, n=0)
    assert (math.isnan(meter.mean), meter.sum) == (True, 0)


def test_every_step_is_in_the_file_and_the_window_on_the_screen(kit, capsys):
    with MetricLog("m.jsonl", every=2) as log:
        log(loss=kit.tensor(1.0), weight=1)
        log({"loss": np.float32(5)}, weight=kit.tensor(3), parts={"a": True}, absent=None)
        log.commit()
        log(loss=9, lr=1e-7, stage="warm")
        log.commit()
        log(loss=math.nan, top=-math.inf, null="\ud800")
        log.commit()
    assert rows() == [
        {"step": 1, "loss": 4, "parts/a": True},
        {"step": 2, "loss": 9, "lr": 1e-7, "stage": "warm"},
        {"step": 3, "loss": "NaN", "top": "-Infinity", "null": "\\ud800"},
    ]
    assert capsys.readouterr().out.startswith(
        "step 2  loss 5  parts/a True  lr 1e-07  stage warm\n"
    )


def test_columns_give_formats_and_each_stray_name_is_reported_once(capsys, caplog):
    log = MetricLog(
        columns={"Loss": ":3.4f", "lr": ":3.2f", "note": ":3.2f", "never": "d"}, every=1
    )
    for _ in range(3):
        log(extra=1, note="text", lr=1e-7, Loss=0.5)
        log.commit()
    assert (
        capsys.readouterr().out.splitlines()[2]
        == "step 3  Loss 0.5000  lr 1e-07  note text  extra 1"
    )
    assert [record.getMessage()[:7] for record in caplog.records] == ["`extra`", "`never`"]


def test_what_cannot_be_logged_is_named(kit):
    log = MetricLog()
    log(loss=kit.tensor(1.0))
    for values, expected in [
        ({"loss": kit.tensor([1.0, 2.0])}, r"`loss` has shape \(2,\)"),
        ({"a": [1]}, "`a` is a list"),
        ({"step": 1}, "another name"),
        ({"a": 1, "weight": -1}, "0 or more"),
    ]:
        with pytest.raises(OnwardError, match=expected):
            log(**values)


def different_names():
    onward.setup_logging("logs")
    rank, meter = dist.rank(), onward.Meter()
    with onward.MetricLog("m.jsonl") as log:
        if rank < 2:
            log(
                {"b": 10 * rank, f"only{rank}": 1} if rank else {"only0": 2, "b": 0},
                weight=1 + 2 * rank,
            )
        log.commit()
    meter.update(rank, n=rank)
    return meter.over_ranks().mean


def test_ranks_are_matched_by_name_and_weighted(framework):
    assert launch(different_names, 3, framework).results() == [5 / 3] * 3
    assert rows() == [{"step": 1, "only0": 2, "b": 7.5, "only1": 1}]
    assert "on this rank  b 10  only1 1" in Path("logs/logs/rank-1.txt").read_text()
    assert "b 7.5" in Path("logs/log.txt").read_text()


def test_accuracy_equals_scikit_learns(kit):
    rng = np.random.default_rng(0)
    logits, target = rng.normal(size=(60, 7)), rng.integers(7, size=60)
    expected = [top_k_accuracy_score(target, logits, k=k) for k in (1, 3)]
    soft = np.eye(7)[target] * 0.9 + 0.01
    cases = [
        (logits, target),
        (logits, soft),
        (logits, target[:, None]),
        (logits, np.eye(7, dtype=int)[target]),
    ]
    cases.append((logits.reshape(4, 15, 7), target.reshape(4, 15)))
    cases.append((logits.reshape(4, 3, 5, 7).transpose(0, 3, 1, 2), target.reshape(4, 3, 5)))
    cases.append((np.concatenate([logits, logits]), np.concatenate([target, np.full(60, -100)])))
    for case in cases:
        for pair in (case, map(kit.tensor, case)):
            assert [top.item() for top in accuracy(*pair, k=(1, 3))] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("logits", "target", "k", "expected"),
    [
        ([[1.0, 0.0], [1.0, 0.0]], [0, 1], 5, 1),
        (np.zeros((0, 3)), np.zeros(0, int), 1, 0),
        (np.zeros((2, 4)), [0, 0], 1, 0.25),
        ([[np.nan, np.nan], [1.0, np.nan]], [0, 0], 2, 0),
        ([[0.0, 1.0]], [7], 1, 0),
        ([[0.0, 1.0]], [-100], 1, 0),
        ([[0.0, -np.inf]], [0], 1, 1),
    ],
)
def test_accuracy_neither_crashes_nor_inflates(kit, logits, target, k, expected):
    for dtype in ("float32", "bfloat16"):
        assert accuracy(kit.tensor(logits, dtype), kit.tensor(target), k).item() == expected


def test_one_logit_a_sample_is_refused(kit):
    with pytest.raises(OnwardError, match="two or more classes"):
        onward.accuracy(kit.tensor([[0.3], [-2.0]]), kit.tensor([[0], [0]]))


def test_soft_labels_whose_class_axis_is_unclear_are_refused():
    with pytest.raises(OnwardError, match="axis 1 or last"):
        accuracy(np.ones((2, 3, 4, 5)), np.ones((2, 3, 4, 5)))
