"""`Job.choose()`."""
