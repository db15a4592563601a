import numpy as np

from heldout.numerics.bfgs import BFGSState
from heldout.numerics.linalg.factorization import factorize_gram


def test_bfgs_steps_match_explicit_inverse_update():
    rng, size = np.random.default_rng(0), 4
    initial_hessians, true_hessians = (
        matrix.mT @ matrix / 12 for matrix in rng.normal(size=(2, 3, 12, size))
    )
    state = BFGSState([factorize_gram(matrix, np.arange(size)) for matrix in initial_hessians])
    inverses, gradients = np.linalg.inv(initial_hessians), rng.normal(size=(3, size))
    for iteration in range(5):
        steps = state.compute_steps(gradients)
        np.testing.assert_allclose(steps, np.einsum("kab,kb->ka", inverses, gradients), rtol=1e-9)
        decreases = np.einsum("kab,kb->ka", true_hessians, steps)
        for inverse, step, decrease in zip(inverses, steps, decreases, strict=True):
            projection = np.eye(size) - np.outer(step, decrease) / (step @ decrease)
            inverse[:] = projection @ inverse @ projection.T + np.outer(step, step) / (step @ decrease)
        state.select_problems(is_active := np.arange(len(steps)) != (1 if iteration == 2 else -1))
        inverses = inverses[is_active]
        true_hessians = true_hessians[is_active]
        gradients = (gradients - decreases)[is_active]
    assert len(steps) == 2


def test_bfgs_skips_update_on_negative_curvature():
    state = BFGSState([factorize_gram(2 * np.eye(2), np.arange(2))])
    state.compute_steps(np.array([[1.0, 0.0]]))
    np.testing.assert_allclose(state.compute_steps(np.array([[3.0, 1.0]])), [[1.5, 0.5]])
