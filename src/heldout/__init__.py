"""Estimate and compare the test error of models by cross-validation, at close to the cost of one fit."""

import lazy_loader

__version__ = "0.1.0"

# The public names are listed in __init__.pyi and imported lazily, so that the CLI starts quickly.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
