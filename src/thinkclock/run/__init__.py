"""Measurement and episode runners, the run log, and executors."""
