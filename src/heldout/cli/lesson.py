"""heldout lesson."""

import heldout as ho
from heldout.cli.options import JsonFlag, ReadFlags
from heldout.cli.outputs import OutputOptions


def lesson(
    file: str | None = None,
    formula: str | None = None,
    /,
    *,
    test: str | None = None,
    truth: str | None = None,
    simulations: int = 300,
    seed: int = 0,
    as_json: JsonFlag = False,
    outputs: OutputOptions | None = None,
    read: ReadFlags = None,
) -> None:
    """
    Parameters
    ----------
    file
        Yesterday's table. Without one, thirty points are simulated.
    formula
        "y ~ x", or "y ~ poly(x, 1..10)" to stop at degree 10.
    test
        Tomorrow's table. Without one, a third of the rows is set aside.
    truth
        The column that holds the true signal, if it is known.
    simulations
        The number of data sets on which the choice of K is studied.
    seed
        The seed of everything random.
    """
    outputs = outputs or OutputOptions()
    outputs.check_paths(file, test)
    result = ho.lesson(file, formula, test=test, truth=truth, simulations=simulations, seed=seed, read=read)
    outputs.write_all(result, as_json)
