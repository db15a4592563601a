"""Detect duplicated rows, which leak test responses to a flexible model."""

import numpy as np

from heldout.data.dataset import Dataset
from heldout.numerics import Array
from heldout.numerics.shuffle import derive_key, permute_indices

DUPLICATE_SAMPLE_SIZE = 2_000


def estimate_duplicate_fraction(dataset: Dataset, keys: list[str]) -> float:
    """Estimate the fraction of rows that duplicate another in `keys` and the response; 0 if chance explains it."""
    block = dataset.gather()
    if len(block) > DUPLICATE_SAMPLE_SIZE:
        # Unlike a random sample, a narrow range of one column keeps duplicates together.
        sample = dataset.source.sample()
        key = max(keys[:50], key=lambda key: len(np.unique(sample[key][:256])))
        values, half_width = np.sort(sample[key]), len(sample) * DUPLICATE_SAMPLE_SIZE // len(block) // 2
        low, high = values.take(
            [len(sample) // 2 - half_width, len(sample) // 2 + half_width + 1], mode="clip"
        )
        block = block.take(
            np.flatnonzero((block[key] >= low) & (block[key] <= high))[: 2 * DUPLICATE_SAMPLE_SIZE]
        )
    if len(block) < 2:
        return 0.0
    x = np.ascontiguousarray(block.stack_columns(keys))
    input_codes = np.unique(x.view(np.dtype((np.void, 8 * len(keys))))[:, 0], return_inverse=True)[1]
    if input_codes.max() + 1 > 0.9 * len(block):
        return 0.0

    def count_distinct(y: Array) -> int:
        return len(np.unique(input_codes + 1j * y))

    # Duplicates that arise by chance in low-cardinality columns persist when y is permuted.
    permutations = [
        permute_indices(np.arange(len(block)), len(block), derive_key(permutation_index))
        for permutation_index in range(5)
    ]
    distinct_count = count_distinct(block.y)
    expected_count = np.mean([count_distinct(block.y[permutation]) for permutation in permutations])
    excess, max_excess = expected_count - distinct_count, expected_count - (input_codes.max() + 1)
    is_significant = excess > 0.25 * len(block) or excess > max(0.75 * max_excess, min(3, len(block) / 10))
    return 1 - distinct_count / len(block) if is_significant and distinct_count <= 0.9 * len(block) else 0.0
