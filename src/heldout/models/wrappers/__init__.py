"""Models that wrap any other in a step learned in each fold: a response transform, imputation or a threshold."""
