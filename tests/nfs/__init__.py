"""`make test-nfs`: jobs on Linux's own NFS client and server, inside User-Mode Linux. See docs/places.md."""
