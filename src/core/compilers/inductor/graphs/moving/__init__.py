"""Lets a graph that was made for one device index serve all the others.

`key.py` gives such a graph one key on all devices. `graph.py` moves a graph of Inductor's to another index, and
`trace.py` an entry of AOTAutograd's. The result is what torch would have saved there.
"""
