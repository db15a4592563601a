"""The options that write a fitted model."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from cyclopts import Parameter

import heldout as ho
from heldout.delivery.summary import RATING_TABLE_SUFFIXES
from heldout.io.output import check_writable


@Parameter(name="*", group="The fitted model")
@dataclass(frozen=True)
class ModelOutputs:
    """Where the model goes. That of a comparison is the best, fitted on all rows.

    Parameters
    ----------
    save_model
        Save the model to this .json file, for heldout predict.
    rating_table
        Write the base rate and the relativities of a log-link model to this .xlsx or .csv file.
    """

    save_model: Path | None = None
    rating_table: Path | None = None

    def check_paths(self, *inputs: str | None) -> None:
        """Validate the paths before any computation."""
        if self.save_model:
            check_writable(self.save_model, filter(None, inputs), [".json"])
        if self.rating_table:
            check_writable(self.rating_table, filter(None, inputs), RATING_TABLE_SUFFIXES)

    def list_writers(self, get_model: "Callable[[], ho.FittedModel]") -> list[Callable[[], None]]:
        """Return a function for each requested output. Only those call `get_model`."""
        writers = []
        if model_path := self.save_model:
            writers.append(lambda: ho.save_model(get_model(), model_path))
        if table_path := self.rating_table:
            writers.append(lambda: get_model().write_rating_table(table_path))
        return writers
