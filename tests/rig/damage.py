"""The kinds of damage that a file or a payload can take."""


def _flip(data):
    at = max(0, len(data) - 9)
    return data[:at] + bytes(byte ^ 1 for byte in data[at : at + 1]) + data[at + 1 :]


DAMAGE = {
    "emptied": lambda data: b"",
    "halved": lambda data: data[: len(data) // 2],
    "zeroed": lambda data: bytes(len(data)),
    "one bit flipped": _flip,
    "grown": lambda data: data + b"\n",
    "deleted": lambda data: None,
}


def damage(path, how):
    data = DAMAGE[how](path.read_bytes())
    path.unlink()
    if data is not None:
        path.write_bytes(data)
