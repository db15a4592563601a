"""The exception for invalid input."""

from heldout.messages import escape_controls


class InputError(ValueError):
    """The data, a formula or an option cannot be used.

    Parameters
    ----------
    message : object
        The cause and the remedy. Control characters are escaped, so the text is safe to print.

    Examples
    --------
    >>> import heldout as ho
    >>> try:
    ...     ho.KFold(1)
    ... except ho.InputError as error:
    ...     print(error)
    The number of folds must be an integer of at least 2, not 1.
    """

    def __init__(self, message: object = "") -> None:
        super().__init__(escape_controls(str(message)))
