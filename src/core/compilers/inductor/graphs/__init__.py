"""Lowers a graph on one rank, for all the ranks that have its key in Inductor's `FxGraphCache`."""
