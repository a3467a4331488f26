"""Causes and cures of failures, for error notes, `doctor` and `choose()`. It imports no compiler."""
