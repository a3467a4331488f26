"""What a process notes down as it works: counters, events, seconds and late compiles. The report reads these."""
