"""Pinned host memory for copies of a device's tensors.

torch rounds each pinned allocation up to a power of two, and keeps it for the life of the process.
One allocation for each tensor would therefore pin up to twice the size of the state. So the tensors
share a few blocks, whose sizes are powers of two.
"""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

_ALIGNMENT = 64
_LEAST_FILL = 7 / 8  # The share of a block that its tensors must fill.
_SMALL_BLOCK = 1 << 16  # A block of up to this many bytes may be emptier.


class Block(NamedTuple):
    size: int
    offsets: dict[int, int]  # Where each tensor starts, by its number.


def buffers_for(tensors: Mapping[int, Tensor]) -> dict[int, Tensor]:
    """Contiguous pinned buffers, by their tensors' numbers. One that fits no block gets none."""
    buffers = {}
    for size, offsets in blocks_for({n: x.nbytes for n, x in tensors.items()}):
        memory = torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)
        for number, offset in offsets.items():
            x = tensors[number]
            buffers[number] = memory[offset : offset + x.nbytes].view(x.dtype).view(x.shape)
    return buffers


def blocks_for(sizes: Mapping[int, int]) -> list[Block]:
    """Pack tensors of these numbers of bytes, largest first. Some may be left out."""
    aligned = {n: -(-size // _ALIGNMENT) * _ALIGNMENT for n, size in sizes.items() if size}
    waiting, blocks = dict(sorted(aligned.items(), key=lambda pair: -pair[1])), []
    while waiting:
        total = sum(waiting.values())
        size = 1 << (total - 1).bit_length()
        block, used = _filled(size if _is_worth_pinning(size, total) else size // 2, waiting)
        if _is_worth_pinning(block.size, used):
            blocks.append(block)
            waiting = {n: each for n, each in waiting.items() if n not in block.offsets}
        else:
            del waiting[next(iter(waiting))]
    return blocks


def _is_worth_pinning(size: int, used: int) -> bool:
    return used > 0 and (size <= _SMALL_BLOCK or used >= size * _LEAST_FILL)


def _filled(size: int, waiting: dict[int, int]) -> tuple[Block, int]:
    """A block with each of the `waiting` tensors that still fits, and the bytes that they take."""
    offsets, used = {}, 0
    for number, each in waiting.items():
        if used + each <= size:
            offsets[number], used = used, used + each
    return Block(size, offsets), used
