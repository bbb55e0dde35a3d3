"""The `Tensors` protocol, on torch, Paddle and NumPy. Sharded tensors are in `test_ranks.py`."""

import importlib
import warnings

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from onward import backends

from toys import Kit

TYPES = ["bool", "uint8", "int32", "int64", "float16", "float32", "float64", "complex64"]
VALUES = np.arange(12, dtype=np.float32).reshape(4, 3)


class NumPyKit:
    """The part of `Kit` that these tests use, for NumPy."""

    name = "numpy"
    array, seed, draw = map(staticmethod, (np.array, np.random.seed, np.random.normal))

    def tensor(self, values, dtype=None, grad=False):
        array = np.array(values)
        return array.astype(dtype or ("float32" if array.dtype.kind == "f" else array.dtype))


@pytest.fixture(params=["torch", "paddle", "numpy"])
def any_kit(request):
    with warnings.catch_warnings(action="ignore"):
        importlib.import_module(request.param)
    return NumPyKit() if request.param == "numpy" else Kit(request.param)


@pytest.fixture
def tensors(any_kit):
    return backends.tensors_named(any_kit.name)


def assert_same(found, expected):
    assert_array_equal(found, expected, strict=True)


def test_a_backend_knows_its_own_tensors_and_nothing_else(any_kit, tensors):
    x = any_kit.tensor(VALUES)
    assert (tensors.NAME, backends.tensors_of(x)) == (any_kit.name, tensors)
    assert tensors.is_tensor(x)
    assert not any(tensors.is_tensor(other) for other in (1.0, np.float32(1), [1.0], None))
    assert tensors.is_tensor(VALUES) == (any_kit.name == "numpy")


def test_an_ordinary_tensor_is_dense_whole_and_on_the_host(any_kit, tensors):
    x = any_kit.tensor(VALUES)
    assert (tensors.is_dense(x), tensors.shard(x), tensors.device(x)) == (True, None, None)
    assert_same(any_kit.array(tensors.move(x, "cpu")), VALUES)


def test_a_sparse_tensor_is_not_dense_and_cannot_be_stored_in_one_piece(kit):
    tensors, x = backends.tensors_named(kit.name), kit.tensor(VALUES)
    sparse = x.to_sparse() if kit.is_torch else x.to_sparse_coo(2)
    assert not tensors.is_dense(sparse)
    with pytest.raises(TypeError, match="sparse"):
        tensors.identity(sparse)


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize(("layout", "indices"), [("coo", "indices"), ("csr", "col_indices")])
def test_a_sparse_tensor_is_rebuilt_from_valid_parts_only(kit, layout, indices):
    tensors, x = backends.tensors_named(kit.name), kit.tensor(VALUES)
    coo = x.to_sparse() if kit.is_torch else x.to_sparse_coo(2)
    parts = tensors.to_parts(coo if layout == "coo" else x.to_sparse_csr())
    assert (tensors.to_parts(x), parts["layout"], parts["shape"]) == (None, layout, [4, 3])
    assert_same(kit.array(tensors.from_parts(parts).to_dense()), VALUES)
    with pytest.raises(ValueError, match="(?i)ind"):
        tensors.from_parts({**parts, indices: parts[indices] + 1})


def test_an_array_of_objects_cannot_be_stored():
    with pytest.raises(TypeError, match="objects"):
        backends.arrays.identity(np.array([None]))


def test_identity_is_equal_only_for_the_same_values_in_the_same_memory(any_kit, tensors):
    x, copy, empty, other_empty = map(any_kit.tensor, (VALUES, VALUES, [], []))
    tied = x if any_kit.name == "numpy" else x.detach()
    assert tensors.identity(x) == tensors.identity(tied)
    different = [x, copy, x[:2], x.T, empty, other_empty]
    assert len({tensors.identity(each) for each in different}) == len(different)


@pytest.mark.parametrize("dtype", TYPES)
def test_values_shapes_and_types_survive_the_way_to_numpy_and_back(any_kit, tensors, dtype):
    for values in (VALUES, VALUES.T, VALUES[:0], VALUES[1, 1]):
        expected = np.array(values, dtype)
        x = any_kit.tensor(expected, dtype)
        assert tensors.dtype(x) == dtype
        assert_same(tensors.to_numpy(x), expected)
        assert_same(any_kit.array(tensors.from_numpy(expected, dtype)), expected)


def test_to_numpy_and_from_numpy_share_memory(any_kit, tensors):
    x, array = any_kit.tensor([1.0, 2.0], grad=True), np.array([1.0, 2.0])
    tensors.to_numpy(x)[0] = 5
    wrapped = tensors.from_numpy(array)
    assert np.shares_memory(tensors.to_numpy(tensors.wrap(array)), array)
    array[0] = 5
    assert any_kit.array(x).tolist() == any_kit.array(wrapped).tolist() == [5, 2]


def test_bfloat16_travels_as_the_upper_half_of_a_float32(any_kit, tensors):
    values = np.array([1.0, -2.5, 2.0**100], np.float32)
    bits = (values.view(np.uint32) >> 16).astype(np.uint16)
    x = tensors.from_numpy(bits, "bfloat16")
    assert_same(any_kit.array(x), values)
    if any_kit.name != "numpy":  # NumPy widens it to float32.
        assert tensors.dtype(x) == "bfloat16"
        assert_same(tensors.to_numpy(any_kit.tensor(values, "bfloat16")), bits)


@pytest.mark.parametrize("dtype", ["float32", "float64", "int64"])
def test_cast_gives_a_copy_with_no_gradient(any_kit, tensors, dtype):
    x = any_kit.tensor(VALUES, grad=True)
    copy = tensors.cast(x, dtype)
    assert_same(any_kit.array(copy), VALUES.astype(dtype))
    assert not getattr(copy, "requires_grad", False)
    copy[0, 0] = 7
    assert_same(any_kit.array(x), VALUES)


def test_assign_writes_into_the_targets_memory_and_keeps_their_types(any_kit, tensors):
    whole, weight = any_kit.tensor(np.zeros((4, 3))), any_kit.tensor([0.0], grad=True)
    sources = [any_kit.tensor(VALUES[:2], "float64"), any_kit.tensor([3.0]), any_kit.tensor([])]
    tensors.assign([whole[:2], weight, any_kit.tensor([])], sources)
    sources[1][0] = 9
    assert_same(any_kit.array(whole), np.concatenate([VALUES[:2], np.zeros((2, 3), np.float32)]))
    assert any_kit.array(weight).tolist() == [3]


@pytest.mark.parametrize("shape", [(4, 3), (1100, 1000)])  # From 4 MiB on, NumPy allocates.
def test_host_buffers_and_full_take_the_type_of_another_tensor(any_kit, tensors, shape):
    like = any_kit.tensor(np.ones(shape), "int32").T
    [empty] = tensors.host_buffers([like])
    assert (tuple(empty.shape), empty.dtype) == (shape[::-1], like.dtype)
    assert tensors.to_numpy(empty).flags.c_contiguous
    assert not np.shares_memory(tensors.to_numpy(empty), tensors.to_numpy(like))
    for value in (0, -7):
        expected = np.full(shape, value, np.int32)
        assert_same(any_kit.array(tensors.full(shape, value, like)), expected)


def test_copy_to_gives_other_memory_even_on_the_host(any_kit, tensors):
    x = any_kit.tensor(VALUES)
    copy = tensors.copy_to(x, "cpu")
    x[0] = -1
    assert_same(any_kit.array(copy), VALUES)


def test_concatenate_rows_and_pick_do_what_numpy_does(any_kit, tensors):
    x, indices = any_kit.tensor(VALUES), np.array([[2, 0], [1, 1], [0, 2], [2, 2]])
    joined = tensors.concatenate([x, any_kit.tensor(VALUES[:1])])
    assert_same(any_kit.array(joined), np.concatenate([VALUES, VALUES[:1]]))
    for rows in (np.array([3, 0, 3]), np.array([1])):
        assert_same(any_kit.array(tensors.rows(x, rows)), VALUES[rows])
    picked = tensors.pick(x, any_kit.tensor(indices), 1)
    assert_same(any_kit.array(picked), np.take_along_axis(VALUES, indices, 1))


def test_scalar_and_numbers_give_python_numbers_of_the_right_kind(any_kit, tensors):
    values = [1.5, 3, -0.25, 2**40]
    copies = [any_kit.tensor(value) for value in values]
    assert repr([tensors.scalar(x) for x in copies]) == repr(values)
    assert repr(tensors.numbers(copies)) == repr(values)
    assert tensors.scalar(any_kit.tensor([[2.0]], grad=True)) == 2
    with pytest.raises((ValueError, RuntimeError)):
        tensors.scalar(any_kit.tensor([1.0, 2.0]))


def test_collate_stacks_inside_tuples_and_dicts(any_kit, tensors):
    samples = [(any_kit.tensor(row), {"n": n, "array": row}) for n, row in enumerate(VALUES)]
    x, extra = tensors.collate(samples)
    assert all(map(tensors.is_tensor, (x, *extra.values())))
    assert_same(any_kit.array(x), VALUES)
    assert_same(any_kit.array(extra["array"]), VALUES)
    assert_same(any_kit.array(extra["n"]), np.arange(4))


def test_the_seeders_do_what_the_frameworks_own_seeding_does(any_kit, tensors):
    def draw_after(number):
        for seed in tensors.seeders():
            seed(number)
        return any_kit.draw()

    any_kit.seed(5)
    expected = any_kit.draw()
    assert draw_after(5) == expected != draw_after(2**63 - 1) == draw_after(2**63 - 1)


@pytest.mark.parametrize("drawn", range(3))  # After 1, NumPy holds a cached Gaussian.
def test_a_random_state_is_read_unnoticed_and_can_be_put_back(any_kit, tensors, drawn):
    any_kit.seed(1)
    expected = [any_kit.draw() for _ in range(drawn + 3)][drawn:]
    any_kit.seed(1)
    for _ in range(drawn):
        any_kit.draw()
    states = [tensors.random_state(), tensors.random_state()]
    assert [any_kit.draw() for _ in range(3)] == expected
    for state in states:
        tensors.set_random_state(state)
        assert [any_kit.draw() for _ in range(3)] == expected


@given(st.sampled_from(["MT19937", "PCG64"]), st.lists(st.sampled_from(["normal", "random"])))
def test_numpys_random_state_is_what_get_state_gives_after_any_draws(generator, draws):
    def plain(state):
        return {**state, "gauss": state["gauss"] if state["has_gauss"] else None}

    usual = np.random.get_bit_generator()
    np.random.set_bit_generator(getattr(np.random, generator)(0))
    try:
        for draw in draws:
            getattr(np.random, draw)()
            expected = plain(np.random.get_state(legacy=False))
            for _ in range(2):
                np.testing.assert_equal(plain(backends.arrays.random_state()), expected)
    finally:
        np.random.set_bit_generator(usual)


def test_normal_draws_float64_from_the_frameworks_generator(any_kit, tensors):
    any_kit.seed(3)
    if any_kit.name == "numpy":
        expected = np.random.randn(2, 3)
    else:
        expected = any_kit.array(any_kit.lib.randn([2, 3], dtype=any_kit.lib.float64))
    any_kit.seed(3)
    assert_same(tensors.normal((2, 3)), expected)
