"""Whole jobs under random faults. `python -m chaos` runs many, and CI a few.

A job has 2 to 5 ranks on up to 3 nodes, a real store and real compiles. Only the GPU's launch is stood in for, and
deadlines are cut to about a second. Each seed draws the kernels, warm nodes, an archive and some of these faults:

- ranks or the store's host killed or frozen, at a random request to the store or compile;
- files and payloads emptied, halved, zeroed, grown, deleted or with a bit flipped;
- disks that fail, caches that are deleted in mid-run, an archive that hangs, and tiny size limits;
- kernels that do not compile, ranks that skip the barrier, and ranks of another GPU, stack or protocol.

One job in ten shares graphs, another tunes in the background, and three behave as a large job does. A job fails if a
rank hangs, meets any error but a kernel's own, or loads a binary other than stock Triton's, or if ranks differ on a
winner that no fault explains.
"""
