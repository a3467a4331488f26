"""The archive: shared storage from which a job on new nodes starts warm."""
