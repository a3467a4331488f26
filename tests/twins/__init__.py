"""Twin tests: generated programs, each run on stock and with the library."""
