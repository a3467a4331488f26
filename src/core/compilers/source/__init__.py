"""Reads a kernel's Python source, to find what it depends on and what it writes."""
