"""The only code that knows the internals of Triton and Inductor."""
