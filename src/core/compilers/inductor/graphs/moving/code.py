"""Changes the device index in the code that Inductor has generated."""

import re
from collections.abc import Mapping

from ..plain import NotPlain

# Where Inductor writes the index, which stands for `{}`.
_PLACES = (
    r"torch\.cuda\._DeviceGuard\({}\)",
    r"torch\.cuda\.set_device\({}\)",
    r"(?:raw_)?stream{0} = get_raw_stream\({0}\)",
    r"stream=(?:raw_)?stream{}\)",
    r"DeviceProperties\(type='(?:cuda|hip)', index={},",
    r"device\(type='cuda', index={}\)",
    r"semaphores_cuda_{}\b",
    # In the stub that benchmarks the graph, and in comments.
    r"device='cuda:{}', dtype=",
    r"torch\.cuda\.default_generators\[{}\]",
    r"\]cuda:{}\"",
    r"device: cuda:{}\b",
)
# The other ways in which code speaks of a device. None has an index.
_WITHOUT_INDEX = (
    r"^(?:from \S+ )?import .*",
    r"^triton_helpers\.set_driver_to_gpu\(\)",
    r"\b_?empty_strided_cuda\b",
    r"device(?:_str)?='\w+'",
    r"(?:device=)?(?:torch\.)?device\(type='\w+'\)",
    r"torch\.cuda\.synchronize\(\)",
    r"\b(?:torch\.ops|aten)\.[\w.]+",
    r"\b(?:triton|cpp)_\w+",
    r"^ *\w+(?=\.run\(| = async_compile\.)",
    r"async_compile\.triton\('\w+'",
)
_COMMENT = r"^ *#.*"
# A kernel is a string or, from torch 2.16, a function. Its body is the same on every device.
_FUNCTION = r"def .*\n(?:[ )].*\n|\n)*"
_KERNEL = rf"(?s:'''.*?''')|^@triton(?s:.*?)^{_FUNCTION}"
_BODY = re.compile(rf"(^@triton\.jit\b.*\n{_FUNCTION})", re.MULTILINE)
_HARMLESS = re.compile("|".join((_KERNEL, _COMMENT, *_WITHOUT_INDEX)), re.MULTILINE)
_INPUTS = re.compile(r"^ +([\w, ]+) = args$", re.MULTILINE)
_DEVICE_WORD = re.compile(r"cuda|device|stream|gpu", re.IGNORECASE)
_WORD = re.compile(r"\w+")
# A generated file is `<second and third letter>/<name>.py`. Its name is a hash of its code.
_FILE = re.compile(r"(?:\b[a-z2-7]{2}(/|', '))?\b(c[a-z2-7]{51})\b")


class CodeMover:
    """Moves text from the device `source` to the device `target`."""

    def __init__(self, source: int, target: int) -> None:
        self._source, self._target = str(source), str(target)
        self._places = re.compile("|".join(place.format(source) for place in _PLACES))

    def check(self, code: str, constants: Mapping[str, object]) -> None:
        """Raises `NotPlain` unless each mention of a device is of a known form."""
        rest = _HARMLESS.sub(" ", self._places.sub(" ", code.replace("device=device(", "device(")))
        names = {*constants, *_WORD.findall(" ".join(_INPUTS.findall(code)))}
        for word in sorted(set(_WORD.findall(rest)) - names):
            if _DEVICE_WORD.search(word):
                raise NotPlain(f"the code of one has {word!r}, which may stand for a device's index")

    def move(self, code: str) -> str:
        """A kernel's body stays as it is. It may be the user's, with names that look like Inductor's own."""
        parts = _BODY.split(code)
        parts[::2] = [self._places.sub(self._move_place, around) for around in parts[::2]]
        return "".join(parts)

    def _move_place(self, place: re.Match[str]) -> str:
        return place[0].replace(self._source, self._target)

    def name_of_constant(self, name: str) -> str:
        """Inductor names its copy of a CPU constant after the device."""
        return re.sub(rf"(?<=_cuda){self._source}(?=(_\d+)?$)", self._target, name)


def rename_files(text: str, new_names: Mapping[str, str]) -> str:
    def rename(file: re.Match[str]) -> str:
        separator, name = file[1], new_names.get(file[2])
        return file[0] if name is None else f"{name[1:3]}{separator}{name}" if separator else name

    return _FILE.sub(rename, text)
