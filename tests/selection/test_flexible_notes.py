import pandas as pd
import pytest
from contract import simulate_table

import heldout as ho


def has_note(text, *arguments, **options):
    return any(text in note for note in ho.compare(*arguments, **options).notes)


@pytest.mark.parametrize("row_count", [50, 6_000])
@pytest.mark.parametrize("response", ["y", "sold"])
def test_duplicate_note_for_flexible_models_without_groups(row_count, response):
    table = simulate_table(row_count).assign(unit=range(row_count))
    duplicated, formula = pd.concat([table, table.iloc[: row_count // 2]]), f"{response} ~ x + region"
    assert has_note("duplicate", f"tree(depth=1): {formula}", duplicated, cv=2)
    assert not has_note("duplicate", f"tree(depth=1): {formula}", duplicated, cv=2, groups="unit")
    assert not has_note("duplicate", f"tree(depth=1): {formula}", table, cv=2)
    assert not has_note("duplicate", formula, duplicated, cv=2)


@pytest.mark.parametrize("formula", ["sold ~ region", "claims ~ region + year", "y ~ region"])
def test_no_duplicate_note_for_chance_duplicates(formula):
    assert not has_note("duplicate", f"tree(depth=1): {formula}", simulate_table(3_000), cv=2)
