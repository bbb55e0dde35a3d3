import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import onward
from onward import pad


def test_all_the_padding_of_two_images_is_masked(kit):
    padded = pad([kit.tensor(np.ones((3, 30, 50))), kit.tensor(np.ones((3, 50, 30)))], 32)
    values, mask, sizes = map(kit.array, padded.to("cpu"))
    assert (values.shape, mask.dtype, sizes.tolist()) == (
        (2, 3, 64, 64),
        bool,
        [[30, 50], [50, 30]],
    )
    assert np.array_equal(mask, values[:, 0] == 0)
    assert (~mask).sum() == 3000


@given(
    st.lists(st.tuples(st.integers(0, 5), st.integers(1, 5)), min_size=1, max_size=3),
    st.sampled_from(
        [("T", None), ("T2", None), ("2TU", None), ("32TU", None), ("T2U", (0, -1)), ("2T", -1)]
    ),
    st.sampled_from(["float32", "int64", "uint8", "bool", "float16", "bfloat16"]),
    st.integers(1, 4),
)
def test_it_equals_numpys_pad(kit, lengths, layout, dtype, multiple):
    form, dims = layout
    shapes = [
        [{"T": t, "U": u}.get(axis) or int(axis.replace("T", "0")) for axis in form]
        for t, u in lengths
    ]
    largest = np.max(shapes, axis=0)
    whole = [
        -(-n // multiple) * multiple if axis in "TU" else n
        for n, axis in zip(largest, form, strict=True)
    ]
    items = [kit.tensor(np.zeros(shape), dtype) for shape in shapes]
    padded = pad(items, multiple, 1, dims)
    widths = [[(0, w - n) for w, n in zip(whole, shape, strict=True)] for shape in shapes]
    expected = np.stack(
        [np.pad(np.zeros(s), w, constant_values=1) for s, w in zip(shapes, widths, strict=True)]
    )
    assert padded.values.dtype == items[0].dtype
    assert np.array_equal(kit.array(padded.values), expected)
    first = tuple(slice(None) if axis in "TU" else 0 for axis in form)
    assert np.array_equal(kit.array(padded.is_padding), expected[(slice(None), *first)])


def test_gradients_flow_through(kit):
    short = kit.tensor([1.0, 2.0], grad=True)
    (pad([short, kit.tensor([3.0, 4.0, 5.0], grad=True)]).values ** 2).sum().backward()
    assert kit.array(short.grad).tolist() == [2, 4]


def test_it_is_a_collate_fn_for_workers_and_runs(kit):
    tokens = [kit.tensor(np.arange(1, n)) for n in (2, 4)]
    with onward.start(dir="run") as run:
        for step in run.steps(
            onward.Loader(tokens, 2, shuffle=False, collate_fn=pad, num_workers=1), steps=1
        ):
            [batch] = step
    assert isinstance(batch, onward.Padded)
    assert batch.values.tolist() == [[1, 0, 0], [1, 2, 3]]
    assert batch.is_padding.tolist() == [[False, True, True], [False] * 3]


@pytest.mark.parametrize(
    ("items", "options", "expected"),
    [
        ([], {}, "one or more"),
        ([[1, 2]], {}, "tensors or arrays"),
        ([np.ones((2, 3)), np.ones((2, 4))], {}, "differ outside the padded axes"),
        ([np.ones(2), np.ones(2, int)], {}, "different types"),
        ([np.ones(2, np.uint8)], {"value": -100}, "cannot hold"),
        ([np.ones(2)], {"dims": 1}, "no axes"),
    ],
)
def test_mistakes_are_named(items, options, expected):
    with pytest.raises(onward.OnwardError, match=expected):
        pad(items, **options)
