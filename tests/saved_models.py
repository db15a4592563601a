"""A simulated table, and a small model of every kind that can be saved.

As a script, it saves the kinds that have no file yet, with their predictions. It never replaces a file.
"""

import json
from pathlib import Path

import numpy as np
import pandas as pd

import heldout as ho

VERSION_1 = Path(__file__).parent / "delivery" / "version_1"
POISSON = {"family": "poisson", "exposure": "years"}
TWEEDIE = {"family": "tweedie:1.5", "exposure": "years"}
KINDS = {
    "linear": ("y ~ poly(x, 3) + zone * age + cut(age, 3) + I(x > 0.5) + start", {}),
    "splines": ("y ~ ns(x, 3) + bs(age, 4) + cut(age, c(-Inf, 30, 50, Inf)) + offset(years)", {}),
    "log-response": ("log(size) ~ x + relevel(zone, ref='c')", {}),
    "ridge": (ho.Ridge("y ~ x + age + zone", penalty=0.1), {}),
    "lasso": (ho.Lasso("y ~ x + age + zone", penalty=0.01), {}),
    "poisson": ("claims ~ log(age) + zone + pmin(x, 0.7)", POISSON),
    "negative-binomial": (ho.GLM("claims ~ x + zone", family="negative-binomial"), POISSON),
    "gamma": (ho.GLM("size ~ x + zone", family="gamma", link="inverse"), {}),
    "lasso-glm": (ho.Lasso("claims ~ x + age + zone", penalty=0.01), POISSON),
    "ridge-glm": (ho.Ridge("claims ~ x + age + zone", penalty=0.01), POISSON),
    "logistic": ("lapsed ~ x + zone", {"threshold": 0.3}),
    "separated": ("rare ~ x + zone", {"family": "binomial"}),
    "multinomial": ("grade ~ x + age", {}),
    "additive": ("claims ~ s(age, k=4) + te(claims_before, month, k=3) + re(zone)", POISSON),
    "auto": (ho.AutoGAM("size ~ age + zone + month + gaps"), {"family": "gamma"}),
    "subset": (ho.Subset("y ~ x + age + zone + years", size=2), {}),
    "stepwise": (ho.Stepwise("claims ~ x + age + zone + start"), POISSON),
    "capped": ("cap(size, 8) ~ x + zone", {"family": "gamma"}),
    "frequency-severity": (ho.FrequencySeverity("claims ~ age + zone", "cost ~ x"), TWEEDIE),
    "fixed": (ho.FixedPredictions("cost ~ size"), TWEEDIE),
    "tree": (ho.Tree("grade ~ x + age + zone", depth=3), {}),
    "tree-missing": (ho.Tree("y ~ gaps + zone + start", depth=3), {"missing": "keep"}),
    "forest": (ho.Forest("claims ~ x + zone + offset(log(size))", trees=3, depth=3), {"family": "poisson"}),
    "boosting": (ho.Boosting("claims ~ x + age + zone", trees=3, depth=2), POISSON),
    "boosting-classes": (ho.Boosting("grade ~ x + zone", trees=2, depth=2), {}),
}


def simulate_table(row_count=300, seed=0):
    rng = np.random.default_rng(seed)
    x, age = rng.uniform(size=row_count), rng.integers(18, 80, row_count)
    zone, years = rng.choice(list("abc"), row_count), rng.uniform(0.2, 1, row_count)
    signal = np.sin(3 * x) + age / 80 + (zone == "b")
    size = np.exp(signal + rng.normal(0, 0.3, row_count))
    claims = rng.poisson(years * np.exp(signal - 1) * rng.gamma(2, 0.5, row_count))
    return pd.DataFrame(
        {
            "x": x,
            "age": age,
            "zone": zone,
            "years": years,
            "start": pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(0, 300, row_count), "D"),
            "month": np.arange(row_count) % 6,
            "claims_before": np.arange(row_count) % 5,
            "gaps": np.where(age < 30, np.nan, x),
            "y": signal + rng.normal(0, 0.3, row_count),
            "size": size,
            "claims": claims,
            "cost": claims * size,
            "lapsed": np.where(rng.uniform(size=row_count) < x, "yes", "no"),
            "rare": 1 * ((rng.uniform(size=row_count) < x) & (zone != "c")),
            "grade": np.array(["low", "mid", "high"])[(2 * x + rng.uniform(size=row_count)).astype(int)],
        }
    )


def simulate_new_rows(row_count=12):
    """Return rows with an unseen level, a missing value and a value beyond the training range."""
    table = simulate_table(row_count, seed=1)
    table.loc[0, "zone"], table.loc[1, "x"], table.loc[2, "age"] = "new", np.nan, 90
    return table


def predict_numbers(model, table):
    """Return the totals or, for classes, the probabilities."""
    return model.predict(table, "probability" if model.schema.classes else "response")


def save_missing_kinds():
    rows_path, expected_path = VERSION_1 / "new_rows.csv", VERSION_1 / "expected.jsonl"
    if not rows_path.exists():
        simulate_new_rows().to_csv(rows_path, index=False)
    for name, (model, options) in KINDS.items():
        if not (path := VERSION_1 / f"{name}.json").exists():
            fitted_model = ho.fit_model(model, simulate_table(100), **options)
            ho.save_model(fitted_model, path)
            with expected_path.open("a") as file:
                print(json.dumps([name, predict_numbers(fitted_model, rows_path).tolist()]), file=file)


if __name__ == "__main__":
    save_missing_kinds()
