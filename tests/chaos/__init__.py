"""Whole jobs under random faults. `python -m chaos` runs many; tests/test_chaos.py runs a few."""
