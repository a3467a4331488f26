"""Internals. The public names are those that `compile_once` and `compile_once.callbacks` export."""
