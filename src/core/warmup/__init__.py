"""`Job.warm_up()`: a discarded pass that compiles the kernels of a step and changes nothing else."""
