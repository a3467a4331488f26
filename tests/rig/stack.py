"""What is installed, read without importing it."""

from importlib import metadata, util

import pytest


def _version(package):
    return tuple(int(part) for part in metadata.version(package).split(".")[:2])


TRITON = _version("triton")
TORCH = _version("torch")

needs_triton_3 = pytest.mark.skipif(TRITON < (3, 0), reason="needs Triton 3")
needs_composer = pytest.mark.skipif(not util.find_spec("composer"), reason="needs Composer")
needs_streaming = pytest.mark.skipif(not util.find_spec("streaming"), reason="needs mosaicml-streaming")
