"""Benchmark the bootstrap against SciPy, and the bias-variance decomposition against mlxtend, on simulated data."""

import numpy as np
from harness import BenchmarkCase, Workload

import heldout as ho

RESAMPLE_COUNT, REFIT_COUNT, MAX_DEGREE, NOISE_SD = 2000, 200, 20, 0.3
POLYNOMIAL_FORMULA = f"y ~ poly(x, 1..{MAX_DEGREE})"


def build_linear_bootstrap() -> BenchmarkCase:
    from scipy import stats

    rng = np.random.default_rng(0)
    x = rng.normal(size=(20_000, 10))
    y = x @ rng.normal(size=10) + rng.normal(size=len(x))
    columns = np.column_stack([np.ones(len(x)), x, y])

    def solve_normal_equations(index: np.ndarray) -> np.ndarray:
        resample = columns.take(index, axis=0)
        products = resample.T @ resample
        return np.linalg.solve(products[:-1, :-1], products[:-1, -1])

    def run_heldout() -> list[float]:
        return [
            estimate.se
            for estimate in ho.bootstrap(ho.Linear(), (x, y), resamples=RESAMPLE_COUNT).estimates.values()
        ]

    def run_peer() -> np.ndarray:
        """Use percentile intervals only: SciPy's BCa would add one fit per row."""
        options = {"n_resamples": RESAMPLE_COUNT, "batch": 20, "method": "percentile", "vectorized": False}
        return stats.bootstrap((np.arange(len(x)),), solve_normal_equations, rng=1, **options).standard_error

    # The resamples differ, so allow four standard errors of the ratio of the two standard errors.
    return BenchmarkCase(run_heldout, run_peer, tolerance=4 / np.sqrt(RESAMPLE_COUNT), input_bytes=x.nbytes)


def build_poisson_bootstrap() -> BenchmarkCase:
    from joblib import Parallel, delayed
    from sklearn.linear_model import PoissonRegressor

    rng = np.random.default_rng(0)
    x = rng.normal(size=(20_000, 10))
    y = rng.poisson(np.exp(x @ rng.normal(0, 0.1, 10))).astype(float)

    def run_heldout() -> list[float]:
        result = ho.bootstrap(ho.GLM(), (x, y), family="poisson", resamples=RESAMPLE_COUNT)
        return [estimate.se for estimate in result.estimates.values()]

    def fit_resamples(seed: int) -> list[np.ndarray]:
        glm = PoissonRegressor(alpha=0, solver="newton-cholesky", warm_start=True, tol=1e-7)
        rng = np.random.default_rng(seed)
        counts = (np.bincount(rng.integers(len(y), size=len(y)), minlength=len(y)) for _ in range(50))
        fits = (glm.fit(x[weights > 0], y[weights > 0], weights[weights > 0]) for weights in counts)
        return [np.append(fit.intercept_, fit.coef_) for fit in fits]

    def run_peer() -> np.ndarray:
        return np.concatenate(Parallel(-1)(map(delayed(fit_resamples), range(RESAMPLE_COUNT // 50)))).std(
            axis=0
        )

    return BenchmarkCase(run_heldout, run_peer, tolerance=4 / np.sqrt(RESAMPLE_COUNT), input_bytes=x.nbytes)


def build_resampled_decomposition() -> BenchmarkCase:
    """Build the decomposition without `truth`, so that heldout resamples and refits as often as mlxtend."""
    from mlxtend.evaluate import bias_variance_decomp

    class BasisRegressor:
        """Least squares on a precomputed basis, without the overhead of scikit-learn's input checks."""

        def fit(self, basis: np.ndarray, y: np.ndarray):
            self.coefficients = np.linalg.solve(basis.T @ basis, basis.T @ y)
            return self

        def predict(self, basis: np.ndarray) -> np.ndarray:
            return basis @ self.coefficients

    table = simulate_curve()
    basis, y = np.polynomial.legendre.legvander(table["x"], MAX_DEGREE), table["y"]

    def run_heldout() -> list[float]:
        return [
            candidate.variance
            for candidate in ho.decompose(POLYNOMIAL_FORMULA, table, refits=REFIT_COUNT).candidates
        ]

    def run_peer() -> list[float]:
        designs = (np.ascontiguousarray(basis[:, : degree + 1]) for degree in range(1, MAX_DEGREE + 1))
        options = {"loss": "mse", "num_rounds": REFIT_COUNT, "random_seed": 1}
        return [bias_variance_decomp(BasisRegressor(), x, y, x, y, **options)[2] for x in designs]

    # Four standard errors of the ratio for degree 1, which has two degrees of freedom per refit.
    return BenchmarkCase(run_heldout, run_peer, tolerance=4 * np.sqrt(2 / REFIT_COUNT))


def build_exact_decomposition() -> BenchmarkCase:
    table = simulate_curve()

    def run_heldout() -> list[float]:
        return [
            candidate.variance
            for candidate in ho.decompose(POLYNOMIAL_FORMULA, table, truth="f", noise_sd=NOISE_SD).candidates
        ]

    def check_variances(variances: list[float]) -> None:
        np.testing.assert_allclose(variances, NOISE_SD**2 * np.arange(2, MAX_DEGREE + 2) / len(table["x"]))

    return BenchmarkCase(run_heldout, build_resampled_decomposition().run_peer, check=check_variances)


def simulate_curve() -> dict[str, np.ndarray]:
    x = np.linspace(-1, 1, 2000)
    return {"x": x, "f": np.sin(3 * x), "y": np.random.default_rng(0).normal(np.sin(3 * x), NOISE_SD)}


WORKLOADS = [
    Workload(
        "bootstrap",
        "Bootstrap of coefficients, 2,000 resamples, 20,000 × 10",
        "scipy.stats.bootstrap on the normal equations",
        3,
        build_linear_bootstrap,
    ),
    Workload(
        "bootstrap-poisson",
        "Bootstrap of a Poisson GLM, 2,000 resamples, 20,000 × 10",
        "PoissonRegressor, warm-started, on all cores",
        2,
        build_poisson_bootstrap,
    ),
    Workload(
        "decompose",
        "Bias and variance, degrees 1 to 20, 200 resamples, 2,000 rows",
        "mlxtend's bias_variance_decomp",
        1,
        build_resampled_decomposition,
    ),
    Workload(
        "decompose-exact",
        "Bias and variance, degrees 1 to 20, exact from a known truth, 2,000 rows",
        "mlxtend's bias_variance_decomp, 200 resamples",
        1,
        build_exact_decomposition,
    ),
]
