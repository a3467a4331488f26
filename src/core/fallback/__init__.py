"""`Job.choose()`: probes implementations in turn, and picks the first that works on every rank."""
