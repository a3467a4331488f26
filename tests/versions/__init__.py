"""The core tests on every minor version of torch, and on the oldest and newest Python: `make test-versions`."""
