"""Runs scenarios on real ranks with real compiles. Only the GPU is stood in for: loading and launching do nothing."""
