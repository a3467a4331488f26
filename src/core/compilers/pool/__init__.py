"""Where autotune candidates compile."""
