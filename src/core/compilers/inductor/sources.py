"""Names for generated code that are the same on every device of one model."""

import re

from ...utils.files import digest_of

# As in `index=3` of a kernel's `DeviceProperties`, `'cuda:3'`, `set_device(3)` and `stream3`.
_DEVICE_INDEX = re.compile(
    r"""(type=\\?['"]\w+\\?['"], index=|\b(?:cuda|xpu):|(?:_DeviceGuard|set_device|get_raw_stream)\(|stream_?)\d+"""
)


def identity_of(source: str) -> str:
    """A digest that leaves out the device index. The code itself is never changed."""
    return digest_of(_DEVICE_INDEX.sub(r"\1", source).encode())
