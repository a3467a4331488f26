"""`make test-nfs`: jobs on Linux's own NFS client and server, inside User-Mode Linux. It takes about 18 CPU minutes.

    make test-nfs ARGS="--versions 3 --targets sm_90 --modes eager --jobs 6"    # one cell

Each of four nodes has one rank, and its own network, mounts, disk and NFS client cache. The home folder, the caches and
the archive are on the mount. Stock is the same program with `disable=True`. Its failures are races, so their number
varies, and it has not failed on NFSv4.2.

The library runs in pairs of jobs: a cold one, then one on emptied nodes that has only the archive. A job fails if a
rank raises or warns, if ranks load different binaries, if a live cache's file is on the mount, or unless each kernel is
compiled once in the first job and never in the second. The run also fails if no stock job does, or if a node
overlooks an archive that another has just made.

The guest has one slow CPU. So each kernel is really compiled once, and its stages are then replayed; a rank's process
serves job after job; Inductor has no workers; and no launcher is built.

It needs Debian 12 on x86-64, with `iproute2`, `e2fsprogs`, `netbase` and `libtirpc-common`, and up to 6 GB in
`/dev/shm`. It unpacks the kernel and the NFS tools from Debian's packages into `.venvs/nfs/`, and installs nothing.
If it says "UML ran out of memory on the host side", the guest's ranks have reached the host's `vm.max_map_count`, and
are killed. Run one cell at a time there, or pass `STACK=gpu`, whose older torch takes fewer pages.
"""
