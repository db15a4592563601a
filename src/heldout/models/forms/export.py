"""Convert designs and their coefficients to stored forms."""

from collections.abc import Sequence

import numpy as np

from heldout.data.column_layout import TermSpan
from heldout.design.coefficients import Coefficients
from heldout.design.design import Design
from heldout.formula.bases import BinTransform
from heldout.formula.variables import Variable
from heldout.models.forms.linear import LinearForm, LinearTerm
from heldout.models.forms.variables import Bins, Columns, Factor, Numeric, Polynomial, Spline
from heldout.numerics import Array
from heldout.numerics.polynomials import PolynomialTransform
from heldout.numerics.splines import SplineTransform


def export_columns(design: Design, variable: Variable) -> Columns:
    """Return the stored form of a numeric `variable`."""
    match transform := design.transforms.get(variable):
        case None:
            return Numeric(variable.key)
        case PolynomialTransform():
            return Polynomial(variable.key, transform.centers, transform.lag_weights, transform.scales)
        case SplineTransform():
            return Spline(variable.key, transform.breaks, np.ascontiguousarray(transform.coefficients))
    raise NotImplementedError(f"{type(transform).__name__} has no stored form.")


def export_factor(design: Design, variable: Variable) -> Factor | Bins:
    transform = design.transforms.get(variable)
    return (
        Bins(variable.key, transform.breaks) if isinstance(transform, BinTransform) else Factor(variable.key)
    )


def export_coefficients(
    coefficients: Coefficients, rows: Sequence[int], *, offset: bool = True, reference_class: bool = False
) -> LinearForm:
    """Return the linear form that has an output for each of `rows` of the coefficients, with leading axes flattened.

    With `reference_class`, an output of zero comes first.
    """
    padded = coefficients.with_unseen_level
    design, layout = padded.design, padded.design.layout
    values = padded.imputed_values.reshape(-1, layout.column_count)[list(rows)]
    if reference_class:
        values = np.vstack([np.zeros(layout.column_count), values])
    whitening = design.whitening if design.canonical_whitening is None else design.canonical_whitening
    if whitening is not None:
        values[:, : len(whitening)] = values[:, : len(whitening)] @ whitening.T
    terms = [_export_term(design, span, values) for span in layout.spans.values() if span.stop > span.start]
    offsets = tuple(input_.key for input_ in layout.formula.offsets if offset)
    return LinearForm(values[:, 0].copy(), terms, offsets)


def _export_term(design: Design, span: TermSpan, values: Array) -> LinearTerm:
    table = values[:, span.start : span.stop].reshape(len(values), -1, *span.shape[len(span.numeric) :])
    # A binned factor has no unseen level.
    table = table[..., *(slice(-1 if factor.basis.is_binned else None) for factor in span.factors)]
    center = design.centers.get(span.term)
    if design.shift is not None and not span.factors:
        center = design.shift[span.start - 1 : span.stop - 1] + (0 if center is None else center)
    return LinearTerm(
        table.copy(),
        tuple(export_columns(design, variable) for variable in span.numeric),
        tuple(export_factor(design, variable) for variable in span.factors),
        center,
    )
