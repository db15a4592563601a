import numpy as np
import pytest
from numpy.testing import assert_allclose

import heldout as ho
from heldout.diagnostics.learning_curve import TRAIN_FRACTIONS, compute_learning_curve
from heldout.diagnostics.run import make_subsample_mask

RNG = np.random.default_rng(0)
X = RNG.normal(size=(400, 3))
Y = X @ [1, -1, 0.5] + RNG.normal(size=400)


def test_learning_curve_matches_refits_on_nested_subsamples():
    fold_ids, design = np.arange(400) % 4, np.column_stack([np.ones(400), X])
    curve = compute_learning_curve(ho.compare(ho.Linear(), (X, Y), cv=fold_ids, seed=3)._get_subject())
    masks = [make_subsample_mask(np.arange(400), 400, 3, fraction) for fraction in TRAIN_FRACTIONS]
    assert (np.diff(np.array(masks, int), axis=0) >= 0).all()
    for mask, train_size, error in zip(masks, curve.train_sizes, curve.errors[0], strict=True):
        train_masks = [mask & (fold_ids != fold) for fold in range(4)]
        fits = np.array([np.linalg.lstsq(design[train], Y[train])[0] for train in train_masks])
        assert error == pytest.approx(np.mean((Y - np.vecdot(design, fits[fold_ids])) ** 2), rel=1e-9)
        assert train_size == np.mean([train.sum() for train in train_masks])
    assert_allclose(curve.train_sizes, 300 * np.array(TRAIN_FRACTIONS), atol=2)


@pytest.mark.parametrize(
    "options",
    [{"cv": "3x2"}, {"cv": "holdout:0.3"}, {"groups": np.arange(400) // 5}, {"test": (X[:50], -Y[:50])}],
    ids=["repeats", "holdout", "groups", "test set"],
)
def test_learning_curve_ends_at_comparison_error(options):
    result = ho.compare([ho.Linear(), ho.KNN(k=[3, 5])], (X, Y), **options)
    curve = compute_learning_curve(result._get_subject())
    assert_allclose(curve.errors[:, -1], [result[label].test_error for label in curve.labels], rtol=1e-9)


def test_learning_curve_is_nan_for_too_few_rows():
    curve = compute_learning_curve(ho.compare("y ~ poly(x, 12)", "examples/curve.csv")._get_subject())
    assert np.isnan(curve.errors[0, 0]) and np.isfinite(curve.errors[0, -1])


def test_learning_plot_has_labeled_nonzero_intervals():
    ax = ho.compare(ho.Linear(), (X, Y)).plot("learning").axes[0]
    bars = [segment for segment in ax.collections[0].get_segments() if len(segment)]
    assert len(bars) == len(TRAIN_FRACTIONS) - 1 and all(low < high for (_, low), (_, high) in bars)
    assert ax.get_legend().get_texts()[1].get_text().startswith("95% interval of the gap")
