"""Compiling one Triton kernel, through the shared cache."""
