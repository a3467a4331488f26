"""The caches on this node's disk. Nothing here knows what an entry contains."""
