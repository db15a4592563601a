import numpy as np
import pandas as pd
import pytest
from contract import simulate_table
from policy_data import assert_results_equal, force_streaming, is_streamed, simulate_policies, write_table

import heldout as ho

TABLE = simulate_table(200)
MONTHS = pd.period_range("1998-06", periods=40, freq="M")[TABLE.day]


@pytest.mark.parametrize("style", ["%Y-%m", "%m/%Y", "%b-%y", "%B %Y", "%YM%m", "%Y %b", "%YQ%q", "Q%q %Y"])
def test_period_labels_split_like_ordinals(style):
    numbers = MONTHS.asfreq("Q").asi8 if "q" in style else MONTHS.asi8
    is_missing = np.arange(len(TABLE)) % 50 == 0
    tables = (
        TABLE.assign(when=pd.Series(values).mask(is_missing)) for values in (MONTHS.strftime(style), numbers)
    )
    actual, expected = (ho.compare("y ~ x", table, cv="time:when").best.fold_errors for table in tables)
    assert actual == expected


def test_time_split_rejects_non_period_labels():
    with pytest.raises(ho.InputError, match="order in time is unknown"):
        ho.compare("y ~ x", TABLE.assign(when=MONTHS.strftime("%b")), cv="time:when")


def test_streamed_periods_and_relevel_match_in_memory(tmp_path, monkeypatch):
    frame = simulate_policies().assign(month=lambda table: table.day.dt.strftime("%b %Y"))
    model, path = 'cost ~ relevel(region, "south") + pmin(age, 60)', write_table(frame, tmp_path, "directory")
    expected = ho.compare(model, frame, cv="time:month")
    force_streaming(monkeypatch)
    actual = ho.compare(model, path, cv="time:month")
    assert is_streamed(actual)
    assert_results_equal(actual, expected)


@pytest.mark.parametrize("step", ["D", "W"])
def test_days_are_not_parsed_as_years(step):
    days = pd.date_range("2024-10-20", periods=40, freq=step)[TABLE.day]
    with pytest.raises(ho.InputError, match="order in time is unknown"):
        ho.compare("y ~ x", TABLE.assign(when=days.strftime("%b-%d")), cv="time:when")


def test_recent_months_with_short_years_are_periods():
    months = MONTHS + 12 * 24
    actual = ho.compare("y ~ x", TABLE.assign(when=months.strftime("%b-%y")), cv="time:when")
    assert actual.best.fold_errors == ho.compare("y ~ x", TABLE, cv="time:day").best.fold_errors


@pytest.mark.parametrize("kind", [str, "category"])
def test_streaming_rejects_unknown_label(kind, tmp_path, monkeypatch):
    path = write_table(
        simulate_policies().dropna(subset="region").astype({"region": kind}), tmp_path, "directory"
    )
    force_streaming(monkeypatch)
    assert is_streamed(ho.compare('cost ~ I(region == "south")', path))
    with pytest.raises(ho.InputError, match="no label 'South'"):
        ho.compare('cost ~ I(region == "South")', path)
