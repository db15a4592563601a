import numpy as np
import pytest
from scipy import stats

from heldout.resampling.replicates import ResamplingUnits, make_batches


@pytest.mark.parametrize("row_count", [2, 30, 256, 257, 700, 5000])
def test_resamples_are_independent_and_uniform(row_count):
    units = ResamplingUnits.from_groups(row_count, None, seed=0)
    counts = np.array(
        [row_counts for batch in make_batches(1030) for row_counts in units.generate_counts(batch)]
    )
    assert counts.shape == (1030, row_count)
    assert (counts.sum(axis=1) == row_count).all()
    assert stats.chisquare(counts.sum(axis=0)).pvalue > 1e-3
    # The count of one row or of a range of rows is binomial, within a bucket of 256 or across several.
    for prefix_length in (1, row_count // 2):
        totals, probability = counts[:, :prefix_length].sum(axis=1), prefix_length / row_count
        assert totals.var() == pytest.approx(row_count * probability * (1 - probability), rel=0.2)
        assert abs(np.corrcoef(totals[1:], totals[:-1])[0, 1]) < 0.12
