"""Says why a kernel or a machine does not work, and agrees on what to run instead."""
