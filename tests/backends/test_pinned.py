"""Packing a state's tensors into pinned blocks. `run/test_standin.py` copies into such blocks."""

import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

pinned = pytest.importorskip("onward.backends.torch.pinned")


@given(st.lists(st.integers(0, 1 << 12) | st.integers(0, 1 << 33), max_size=40))
def test_blocks_are_powers_of_two_that_their_tensors_nearly_fill_without_overlap(sizes):
    blocks = pinned.blocks_for(dict(enumerate(sizes)))
    placed = [number for block in blocks for number in block.offsets]
    assert len(placed) == len(set(placed))
    for size, offsets in blocks:
        spans = sorted((offset, offset + sizes[number]) for number, offset in offsets.items())
        edges = [*itertools.chain.from_iterable(spans), size]
        assert edges == sorted(edges)
        assert all(offset % 16 == 0 for offset in offsets.values())  # The widest type's size.
        assert size.bit_count() == 1
        assert size <= max(1 << 16, sum(sizes[number] + 64 for number in offsets) * 8 / 7)


def test_the_moments_of_gpt_2_xl_are_all_pinned_with_little_to_spare():
    width = 1600
    block = [3 * width * width, width * width, 4 * width * width, 4 * width * width, 13 * width]
    sizes = [4 * values for values in [50257 * width, 1024 * width, *block * 48] * 2]
    blocks = pinned.blocks_for(dict(enumerate(sizes)))
    assert sum(len(each.offsets) for each in blocks) == len(sizes)
    assert sum(each.size for each in blocks) < 1.04 * sum(sizes)
    assert sum(1 << (size - 1).bit_length() for size in sizes) > 1.4 * sum(sizes)
