"""Write the simulated example files to this script's directory."""

from pathlib import Path

import numpy as np
import pandas as pd

OUTPUT_DIRECTORY = Path(__file__).parent


def simulate_curve(rng, row_count=60):
    x = np.sort(rng.uniform(0, 3, row_count)).round(3)
    signal = np.sin(2 * x) + x / 2
    return pd.DataFrame({"x": x, "y": signal + rng.normal(0, 0.3, row_count), "f": signal}).round(4)


def simulate_motor(rng, row_count=20_000):
    """One row for each policy. Claims are Poisson, U-shaped in age, and each claim's cost is Gamma."""
    age = (18 + 67 * rng.beta(1.8, 2.6, row_count)).astype(int)
    region = rng.choice(["City", "Coast", "Hills", "Plain"], row_count, p=[0.35, 0.25, 0.15, 0.25])
    vehicle = rng.choice(["Estate", "Hatch", "Sport", "Van"], row_count, p=[0.3, 0.45, 0.1, 0.15])
    power = rng.lognormal(4.2 + 0.5 * (vehicle == "Sport"), 0.25).astype(int)
    bonus = rng.binomial(10, np.clip((age - 15) / 40, 0, 0.85))
    years = np.minimum(1, rng.uniform(0.05, 2, row_count)).round(2)
    by_age = 1.3 * np.exp((18 - age) / 7) + 0.9 * np.clip((age - 60) / 20, 0, None) ** 2
    rate = 0.14 * np.exp(by_age + 0.4 * (region == "City") + 0.5 * np.log(power / 70) - 0.04 * bonus)
    claims = rng.poisson(rate * years)
    severity = 1500 * (power / 70) ** 0.6 * np.exp(0.3 * (vehicle == "Van"))
    cost = rng.gamma(1.6 * claims, severity / 1.6).round().astype(int)
    columns = {
        "age": age,
        "region": region,
        "vehicle": vehicle,
        "power": power,
        "bonus": bonus,
        "years": years,
    }
    outcome = {"claims": claims, "cost": cost, "claimed": np.where(claims > 0, "yes", "no")}
    # The premium in force knows only two age bands and the city.
    annual_premium = 225 * np.where(age < 25, 1.7, 1) * np.where(region == "City", 1.25, 1)
    current = (annual_premium * years).round(2)
    return pd.DataFrame({"policy": np.arange(1, row_count + 1), **columns, **outcome, "current": current})


def simulate_renewals(rng, row_count=500):
    """The first policies a year later, each to be quoted for a full year."""
    policies = simulate_motor(rng).head(row_count).drop(columns=["claims", "cost", "claimed", "current"])
    return policies.assign(age=policies.age + 1, years=1)


if __name__ == "__main__":
    simulators = {"curve": simulate_curve, "motor": simulate_motor, "renewals": simulate_renewals}
    for name, simulate in simulators.items():
        simulate(np.random.default_rng(1)).to_csv(OUTPUT_DIRECTORY / f"{name}.csv", index=False)
