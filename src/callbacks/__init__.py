"""Adapters from trainers to a job. Each module imports its own trainer, so this package imports none."""
