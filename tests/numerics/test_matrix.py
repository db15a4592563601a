import numpy as np
import pytest

from heldout.numerics.linalg.factorization import factorize_gram
from heldout.numerics.linalg.matrix import CodedColumns, DesignMatrix


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("seed", range(3))
def test_design_matrix_products_match_dense(order, seed):
    rng = np.random.default_rng(seed)
    codes, other_codes, group_ids = rng.integers(0, 4, (3, 50))
    terms = (
        CodedColumns(codes, None, 4, 4),
        CodedColumns(codes, rng.normal(size=50), 8, 4),
        CodedColumns(other_codes, None, 12, 5),
    )
    x = DesignMatrix(np.array(rng.normal(size=(50, 3)), order=order), terms)
    dense, w, z = x.to_array(), rng.random(50), rng.normal(size=50) * (rng.random(50) < 0.3)
    beta, form = rng.normal(size=(4, 17)), np.cov(rng.normal(size=(17, 30)))
    assert x.matvec(beta) == pytest.approx(beta @ dense.T)
    assert x.matvec_by_group(beta, group_ids) == pytest.approx((dense * beta[group_ids]).sum(axis=1))
    assert x.rmatvec(z) == pytest.approx(z @ dense)
    assert x.evaluate_quadratic_form(form) == pytest.approx((dense @ form * dense).sum(axis=1))
    products = x.compute_cross_products(w, z, group_ids, 4)
    for group_id in range(4):
        group_rows = dense * (group_ids == group_id)[:, None]
        assert products.assemble_gram(group_id) == pytest.approx(group_rows.T * w @ group_rows)
        assert products.target[group_id] == pytest.approx(z @ group_rows)


def test_factorize_gram_rank_is_scale_invariant():
    a, b, c = np.random.default_rng(0).normal(size=(3, 40))
    x = np.column_stack([a * 1e12, b * 1e-12, a + b, 0 * a, c])
    assert factorize_gram(x.T @ x, np.arange(5)).active_columns.tolist() == [0, 1, 4]


@pytest.mark.parametrize("order", "CF")
def test_chunked_products_match_dense(monkeypatch, order):
    monkeypatch.setattr("heldout.numerics.linalg.matrix._CHUNK_CELL_COUNT", 1)
    rng = np.random.default_rng(0)
    x = DesignMatrix(np.array(rng.normal(size=(1001, 3)), order=order))
    dense, (w, z), group_ids = x.to_array(), rng.random((2, 1001)), rng.integers(0, 2, 1001)
    products, directions = x.compute_cross_products(w, z, group_ids, 2), np.tril(rng.normal(size=(4, 4)))
    for group_id in range(2):
        mask = group_ids == group_id
        np.testing.assert_allclose(products.assemble_gram(group_id), dense.T * (w * mask) @ dense)
        np.testing.assert_allclose(products.target[group_id], z * mask @ dense)
    np.testing.assert_allclose(
        x.compute_projection_norms(directions), np.square(dense @ directions.T).sum(axis=1)
    )
