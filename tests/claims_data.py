"""A simulated portfolio with claim counts and costs, and the splits that pure-premium models are tested under."""

import numpy as np
import pandas as pd
from contract import SPLITS

OPTIONS = {"family": "tweedie:1.5", "exposure": "years"}
PRICING_SPLITS = {name: OPTIONS | options for name, options in SPLITS.items()}


def simulate_claims(row_count=90, seed=0):
    rng = np.random.default_rng(seed)
    age, power = rng.uniform(18, 80, row_count), rng.normal(size=row_count)
    region, years = rng.choice(["east", "north", "south"], row_count), rng.uniform(0.3, 2, row_count)
    rate = np.exp(0.3 - age / 80 + 0.4 * (region == "north"))
    claims, severity = rng.poisson(rate * years), 1000 * np.exp(0.3 * power)
    return pd.DataFrame(
        {
            "age": age,
            "power": power,
            "region": region,
            "years": years,
            "claims": claims,
            "cost": rng.gamma(2 * claims, severity / 2),
            "current": years * rate * 1000,
            "w": rng.uniform(0.5, 3, row_count),
            "day": rng.integers(0, 40, row_count),
            "fold": rng.integers(1, 5, row_count),
            "unit": rng.integers(0, row_count // 3, row_count),
        }
    )


def predict_by_fold(table, fit_and_predict):
    """Return the held-out predictions of `fit_and_predict(train, test)` under the column `fold`."""
    predictions = np.empty(len(table))
    for fold in table.fold.unique():
        is_test = (table.fold == fold).to_numpy()
        predictions[is_test] = fit_and_predict(table[~is_test], table[is_test])
    return predictions


def compute_tweedie_error(table, rates, weights=1.0):
    y = table.cost / table.years
    return np.average(4 * (np.sqrt(y) - np.sqrt(rates)) ** 2 / np.sqrt(rates), weights=table.years * weights)
