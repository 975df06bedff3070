"""Uncertainty and sensitivity analysis of any callable."""
