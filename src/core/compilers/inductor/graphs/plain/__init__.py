"""Tells whether a graph is plain, and so may be lowered by one rank for others."""


class NotPlain(Exception):
    """Its message completes "graphs were not shared, as ..."."""
