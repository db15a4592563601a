import numpy as np

import heldout as ho


def test_an_effect_is_found_however_its_term_is_spaced():
    x = np.linspace(0, 6, 40)
    result = ho.compare("y ~ s(x,k=4)", {"x": x, "y": np.sin(x) + np.cos(50 * x)}, cv=2)
    figures = [result.plot(kind) for kind in ("effect:s(x,k=4)", "effect:s(x, k=4)")]
    assert np.array_equal(*(figure.axes[0].lines[0].get_xydata() for figure in figures))
