"""Decides which rank builds an entry, and sends it to the others. It sees only names and bytes."""
