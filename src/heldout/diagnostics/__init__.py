"""Lift, calibration and actual against expected, from held-out predictions."""
