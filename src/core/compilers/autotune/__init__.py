"""Autotuning: one rank times the candidates, and every rank gets the same winner."""
