"""Generated programs for the three trainers. They run on the CPU, with real compiles for the stand-in GPU."""
