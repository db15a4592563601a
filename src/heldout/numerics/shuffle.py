"""A seeded permutation of which any range can be computed independently.

Seeded results must be stable across releases, so this uses fixed integer arithmetic (SplitMix64) instead of
NumPy's generators, whose streams may change.
"""

from typing import TypeVar

import numpy as np

from heldout.numerics import Array

Number = TypeVar("Number", int, Array)

_WINDOW_SIZE = 4096  # indices are shuffled within windows of this size
_GOLDEN_GAMMA = 0x9E3779B97F4A7C15


def _mix_bits(x: Number) -> Number:
    """Apply the SplitMix64 finalizer. An array is modified in place, and wraps modulo 2**64."""
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        x ^= x >> shift
        x *= factor
        if isinstance(x, int):
            x %= 2**64
    x ^= x >> 31
    return x


def derive_key(*components: int) -> int:
    """Derive a 64-bit key from a seed and further integers that distinguish its uses."""
    key = 0
    for component in components:
        key = _mix_bits((key + (int(component) + 1) * _GOLDEN_GAMMA) % 2**64)
    return key


def hash_indices(indices: Array, key: int) -> Array:
    """Return a pseudorandom 64-bit integer for every entry of `indices`."""
    return _mix_bits(indices.astype(np.uint64, copy=False) * _GOLDEN_GAMMA + key)


def permute_indices(indices: Array, size: int, key: int) -> Array:
    """Return the images of `indices` under the permutation of `range(size)` that `key` determines."""
    if not len(indices):
        return indices
    start = int(indices.min()) // _WINDOW_SIZE * _WINDOW_SIZE
    stop = min(size, (int(indices.max()) // _WINDOW_SIZE + 1) * _WINDOW_SIZE)
    window_indices = np.arange(start, stop, dtype=np.uint64)
    # Pack random high bits above the index's low bits, so that a plain sort yields the permutation.
    sort_keys = hash_indices(window_indices, key) & (2**64 - _WINDOW_SIZE) | window_indices & (
        _WINDOW_SIZE - 1
    )
    full_window_end = len(window_indices) // _WINDOW_SIZE * _WINDOW_SIZE
    sort_keys[:full_window_end].reshape(-1, _WINDOW_SIZE).sort()
    sort_keys[full_window_end:].sort()
    return (sort_keys & (_WINDOW_SIZE - 1) | window_indices & (2**64 - _WINDOW_SIZE)).view(np.int64)[
        indices - start
    ]
