"""The order of an epoch: a keyed permutation, computed for just the positions that are needed."""

import numpy as np
import xxhash
from numpy.typing import NDArray

_ROUNDS = 6
# A Feistel network over few bits reaches few of the possible orders, so datasets up to this size
# are sorted by a hash instead.
_SORTED_UP_TO = 1024
_MULTIPLIERS = np.uint32(0x7FEB352D), np.uint32(0x846CA68B)
_SHIFTS = np.uint32(16), np.uint32(15)


def _mix(x: NDArray[np.uint32]) -> NDArray[np.uint32]:
    """Scramble 32-bit words in place. The constants are those of Wellons's lowbias32."""
    for shift, multiplier in zip(_SHIFTS, _MULTIPLIERS, strict=True):
        x ^= x >> shift
        x *= multiplier
    return x


def permute(
    positions: NDArray[np.int64], size: int, seed: int, epoch: int | str
) -> NDArray[np.int64]:
    """The samples that stand at `positions` when `size` samples are shuffled for `epoch`.

    Time and memory depend on the number of positions only. Stored runs rely on these values.

    Examples:
        >>> sorted(permute(np.arange(5), 5, seed=0, epoch=0).tolist())
        [0, 1, 2, 3, 4]
    """
    digests = (
        xxhash.xxh3_64_intdigest(f"order/{seed}/{epoch}/{n}".encode()) for n in range(_ROUNDS)
    )
    keys = [np.uint32(digest & 0xFFFFFFFF) for digest in digests]
    if size <= _SORTED_UP_TO:
        ranks = np.arange(size, dtype=np.uint32)
        for key in keys[:3]:
            ranks = _mix(ranks ^ key)
        return np.argsort(ranks).astype(np.int64)[positions]
    bits = (size - 1).bit_length()
    samples = _feistel(positions, bits, keys)
    # The network permutes all numbers below a power of two. A result of `size` or more goes through
    # it again until it is in range (cycle walking), and the mapping stays one-to-one.
    outside = np.flatnonzero(samples >= size)
    while outside.size:
        samples[outside] = again = _feistel(samples[outside], bits, keys)
        outside = outside[again >= size]
    return samples


def _feistel(x: NDArray[np.int64], bits: int, keys: list[np.uint32]) -> NDArray[np.int64]:
    low_bits = bits // 2
    halves = [(x >> low_bits).astype(np.uint32), (x & ((1 << low_bits) - 1)).astype(np.uint32)]
    drops = np.uint32(32 - (bits - low_bits)), np.uint32(32 - low_bits)
    for number, key in enumerate(keys):
        side = number % 2
        halves[side] ^= _mix(halves[1 - side] ^ key) >> drops[side]
    return (halves[0].astype(np.int64) << low_bits) | halves[1]
