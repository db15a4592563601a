"""Benchmark subset selection against R's leaps, and term tests and stepwise against warm-started glum."""

import atexit
import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from harness import BenchmarkCase, Workload, find_data_file, get_test_errors

import heldout as ho

FOLD_COUNT = 10
NUMBERS = ["ageph", "bm", "power", "agec"]
FACTORS = ["coverage", "sex", "fuel", "use", "fleet", "postcode"]
TERMS = [*NUMBERS, *FACTORS]
OPTIONS = {"family": "poisson", "exposure": "expo", "cv": "column:fold"}


def build_subset(row_count, column_count, method, correlation=0.0):
    """Simulate ten nonzero slopes of random size. `correlation` is that between adjacent columns."""
    if not shutil.which("Rscript"):
        return None
    rng, folds = np.random.default_rng(0), np.arange(row_count) % FOLD_COUNT
    x = rng.normal(size=(row_count, column_count))
    for column in range(1, column_count):
        x[:, column] = correlation * x[:, column - 1] + np.sqrt(1 - correlation**2) * x[:, column]
    y = x[:, :: column_count // 10] @ rng.normal(size=10) + rng.normal(size=row_count)
    with tempfile.TemporaryDirectory() as directory:
        np.vstack([folds, y, x.T]).tofile(path := Path(directory, "table.bin"))
        script, r_method = Path(__file__).with_name("regsubsets.R"), method.replace("best", "exhaustive")
        command = ["Rscript", script, path, str(row_count), r_method, "30"]
        process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        atexit.register(process.communicate)  # R exits when its input closes
        assert process.stdout.readline() == "ready\n"

    def run_leaps():
        print("run", file=process.stdin, flush=True)
        return np.array(process.stdout.readline().split(), float)

    model = ho.Subset(size=range(1, 31), method=method)
    return BenchmarkCase(
        lambda: get_test_errors(ho.compare(model, (x, y), cv=folds)), run_leaps, 1e-9, x.nbytes
    )


class GlumVariants:
    """Fits subsets of TERMS with glum on prebuilt tabmat blocks, each from the last coefficients of its terms."""

    def __init__(self, table):
        import tabmat

        self.y, self.w, self.folds = (
            (table.nclaims / table.expo).to_numpy(),
            table.expo.to_numpy(),
            table.fold.to_numpy(),
        )
        self.numbers = table[NUMBERS].astype(float)
        self.factors = {
            name: tabmat.CategoricalMatrix(table[name].astype("category"), drop_first=True)
            for name in FACTORS
        }
        self.sizes = dict.fromkeys(NUMBERS, 1) | {
            name: block.shape[1] for name, block in self.factors.items()
        }

    def fit(self, terms, fold, start):
        """Return the AIC up to a constant, the held-out predictions, and the coefficients by term."""
        import tabmat
        from glum import GeneralizedLinearRegressor

        terms, train = [term for term in TERMS if term in terms], np.flatnonzero(self.folds != fold)
        blocks = [self.factors[term] for term in terms if term in FACTORS]
        if numbers := [term for term in terms if term in NUMBERS]:
            blocks.insert(0, tabmat.DenseMatrix(self.numbers[numbers].to_numpy()))
        x, intercept = tabmat.SplitMatrix(blocks), np.log(np.average(self.y[train], weights=self.w[train]))
        values = [
            [start.get("intercept", intercept)],
            *(start.get(term, np.zeros(self.sizes[term])) for term in terms),
        ]
        start_params = np.concatenate(values) if x.shape[1] > 1 else None  # glum fails to start one column
        model = GeneralizedLinearRegressor(family="poisson", alpha=0, start_params=start_params)
        mean = model.fit(x[train, :], self.y[train], sample_weight=self.w[train]).predict(x)
        aic = 2 * self.w[train] @ (mean - self.y * np.log(mean))[train] + 2 * x.shape[1]
        slopes = np.split(model.coef_, np.cumsum([self.sizes[term] for term in terms])[:-1])
        return (
            aic,
            mean[self.folds == fold],
            dict(zip(terms, slopes, strict=True), intercept=model.intercept_),
        )

    def compute_error(self, fold, predictions):
        """Return the held-out MSE of the rate, which unlike the deviance does not depend on how far glum diverges."""
        is_test = self.folds == fold
        return np.average((self.y[is_test] - predictions) ** 2, weights=self.w[is_test])

    def run_drop_one(self, folds):
        variants = [TERMS, *([other for other in TERMS if other != term] for term in TERMS)]
        errors, starts = np.zeros((len(variants), len(folds))), [{}] * len(variants)
        for fold_index, fold in enumerate(folds):
            for index, terms in enumerate(variants):
                _, predictions, starts[index] = self.fit(terms, fold, starts[index] or starts[0])
                errors[index, fold_index] = self.compute_error(fold, predictions)
        return errors

    def run_stepwise(self, fold):
        terms, best, starts = frozenset(), (np.inf, None, {}), {}
        while True:
            moves = [terms ^ {term} for term in TERMS if terms ^ {term}]
            fits = {move: self.fit(move, fold, starts | best[2]) for move in moves}
            starts = {term: value for fit in fits.values() for term, value in fit[2].items()}
            if fits[move := min(fits, key=lambda move: fits[move][0])][0] >= best[0]:
                return [[self.compute_error(fold, best[1])]]
            terms, best = move, fits[move]


def build_belgian(is_stepwise):
    """The peer runs every fold of the drop-one table, but only the first fold of the stepwise search."""
    if (path := find_data_file("beMTPL97.parquet")) is None:
        return None
    table = pd.read_parquet(path).astype(dict.fromkeys(FACTORS, "category"))
    formula, peer, folds = f"nclaims ~ {' + '.join(TERMS)}", GlumVariants(table), np.unique(table.fold)
    folds, latest = folds[:1] if is_stepwise else folds, {}

    def run_heldout():
        if is_stepwise:
            return ho.compare(ho.Stepwise(formula), table, **OPTIONS)
        return ho.compare_terms(formula, table, **OPTIONS)

    def run_peer():
        latest["errors"] = peer.run_stepwise(folds[0]) if is_stepwise else peer.run_drop_one(folds)

    def check(result):
        rates = result.predictions("rate").to_numpy().T
        errors = [[peer.compute_error(fold, rate[peer.folds == fold]) for fold in folds] for rate in rates]
        np.testing.assert_allclose(errors, latest["errors"], rtol=1e-5)  # glum keeps its default tolerance

    return BenchmarkCase(run_heldout, run_peer, check=check, peer_scale=FOLD_COUNT / len(folds))


WORKLOADS = [
    Workload(
        "forward",
        "Forward subsets, sizes 1 to 30, 200,000 × 100",
        "leaps",
        20,
        lambda: build_subset(200_000, 100, "forward"),
    ),
    Workload(
        "best-subset",
        "Best subsets of every size, 10,000 × 30",
        "leaps",
        2,
        lambda: build_subset(10_000, 30, "best"),
    ),
    Workload(
        "best-correlated",
        "The same, with adjacent columns correlated at 0.7",
        "leaps",
        2,
        lambda: build_subset(10_000, 30, "best", 0.7),
    ),
    Workload(
        "drop-one",
        "Drop-one table, 163,212 Belgian policies, 10 terms",
        "glum",
        15,
        lambda: build_belgian(False),
    ),
    Workload(
        "stepwise",
        "Stepwise by AIC over the same terms",
        "glum, one fold × 10",
        15,
        lambda: build_belgian(True),
    ),
]
