"""`accuracy`, against scikit-learn's and on awkward input."""

import numpy as np
import pytest
from sklearn.metrics import top_k_accuracy_score

import onward
from onward import OnwardError, accuracy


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
