"""Protection from faults of other packages: forks, stale locks, shared memory and unusable caches."""
