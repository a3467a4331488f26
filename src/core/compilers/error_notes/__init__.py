"""Adds a note with the cause and cure to a kernel's error."""
