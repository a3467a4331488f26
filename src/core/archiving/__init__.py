"""A job's dealings with its archive: what it takes, what it adds, and how long it waits for either."""
