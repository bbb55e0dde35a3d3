import collections
import math
import os
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import onward
from onward import CheckpointError

from processes import launch


def again(state):
    onward.save("state.safetensors", state)
    return onward.load("state.safetensors")


keys = st.integers() | st.text() | st.tuples(st.integers()) | st.none()
dtypes = st.sampled_from(["?", "u2", "i8", "f2", "f8", "c16", "U3", "M8[s]"])
leaves = (
    keys
    | st.floats()
    | st.booleans()
    | st.binary()
    | hnp.arrays(dtypes, hnp.array_shapes(min_dims=0, min_side=0))
)
trees = st.recursive(
    leaves, lambda x: st.lists(x) | st.tuples(x, x) | st.dictionaries(keys, x), max_leaves=8
)


@given(trees)
def test_any_tree_comes_back_as_it_was(tree):
    assert repr(again(tree)) == repr(tree)


def test_the_standard_containers_and_numpy_scalars_come_back():
    state = [
        collections.Counter([1]),
        collections.OrderedDict(a={2}),
        collections.deque([1], 3),
        Path("a"),
    ]
    state += [collections.defaultdict(list, a=[1]), np.float32(1.5), np.bool_(True), -math.inf, 1j]
    state.append({"a.b": np.ones(1), "a": {"b": np.zeros(1)}, "__metadata__": np.ones(2)})
    assert repr(again(state)) == repr(state)


def test_awkward_tensors_come_back(kit):
    matrix = kit.tensor(np.arange(6.0).reshape(2, 3))
    state = {
        "a": matrix,
        "tied": matrix,
        "turned": matrix.T,
        "part": matrix[1],
        "flag": kit.tensor(True),
    }
    state |= {"half": kit.tensor([1.5, -3.0], "bfloat16"), "empty": kit.tensor(np.zeros((0, 2)))}
    state |= {
        "scalar": kit.tensor(2.0, "bfloat16"),
        "conjugate": kit.tensor([1 + 2j], "complex64").conj(),
    }
    loaded = again(state)
    assert loaded["tied"] is loaded["a"]
    for name, tensor in state.items():
        assert (loaded[name].dtype, loaded[name].shape) == (tensor.dtype, tensor.shape)
        assert loaded[name].tolist() == tensor.tolist()


def reading():
    assert not {"torch", "paddle"} & set(sys.modules)
    return onward.load("weights.safetensors")


def test_weights_can_be_read_with_no_framework(kit):
    model = kit.net()
    onward.save("weights.safetensors", model.state_dict())
    np.testing.assert_equal(safetensors.numpy.load_file("weights.safetensors"), kit.weights(model))
    onward.save(
        "weights.safetensors", {**model.state_dict(), "half": kit.tensor([1.5], "bfloat16")}
    )
    [arrays] = launch(reading, 1, "none").results()
    np.testing.assert_equal(arrays, {**kit.weights(model), "half": np.float32([1.5])})


def test_every_changed_byte_and_every_cut_is_noticed():
    onward.save("a", {"w": np.arange(3, dtype=np.float32), "n": [1, 2.5]})
    whole = Path("a").read_bytes()
    for at in range(len(whole)):
        changed = [whole[:at] + bytes([whole[at] ^ bit]) + whole[at + 1 :] for bit in (1, 16, 128)]
        for damaged in (*changed, whole[:at]):
            Path("b").write_bytes(damaged)
            with pytest.raises(CheckpointError, match="damaged"):
                onward.load("b")


def test_a_refused_state_leaves_the_old_file_and_files_follow_the_umask():
    before = os.umask(0o027)
    onward.save("a", 1)
    os.umask(before)
    loop = []
    loop.append(loop)
    for state, expected in [
        ({"f": [print]}, "`state.f.0` is a builtin"),
        (loop, "holds itself"),
        (np.array([{}]), "objects"),
    ]:
        with pytest.raises(CheckpointError, match=expected):
            onward.save("a", state)
    assert (onward.load("a"), os.listdir(), Path("a").stat().st_mode & 0o777) == (1, ["a"], 0o640)


def test_a_url_is_not_taken_for_a_folder():
    for call in (lambda url: onward.save(url, {}), onward.load, onward.MetricLog):
        with pytest.raises(onward.OnwardError, match="not a URL"):
            call("memory://bucket/file")
    assert not os.listdir()
