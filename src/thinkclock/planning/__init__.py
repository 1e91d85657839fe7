"""Estimators, intervals, curves and the choice of budget: arrays in, tables out."""
