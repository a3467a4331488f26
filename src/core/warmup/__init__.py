"""A discarded pass that compiles the kernels of a step, and leaves no other trace."""
