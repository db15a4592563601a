"""scikit-learn's cross-validation functions and searches, with its arguments and results, by faster routes."""

from heldout.model_selection.search import GridSearchCV, RandomizedSearchCV
from heldout.model_selection.validation import cross_val_predict, cross_val_score, cross_validate

__all__ = ["GridSearchCV", "RandomizedSearchCV", "cross_val_predict", "cross_val_score", "cross_validate"]
