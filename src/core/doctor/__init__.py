"""The checks of `compile-once doctor`."""
