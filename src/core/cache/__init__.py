"""What is kept on disk. Sees names and bytes only."""
