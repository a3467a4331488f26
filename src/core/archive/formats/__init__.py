"""The formats of the files in an archive. Nothing here knows what an entry contains.

::

    <archive>/v1/<stack>/kernels/<time>-<id>.pack         entries: kernels, launchers, winners and graphs
    <archive>/v1/<stack>/kernels/<time>-<id>.catalogue    which pack holds which entry
    <archive>/v1/<stack>/graphs/                          graphs of version 1, which are only read

No file is ever changed, and no two writers choose the same name, so there are no locks.
"""
