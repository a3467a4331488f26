"""Estimates from a kernel's TTGIR how many registers a thread needs.

It counts the floating-point tensors that must be held whole at one time: what is loaded from global memory, products,
values that a loop carries, and what is computed from those. They are taken to be spread evenly over the threads.
Addresses and masks are left out, and so is what comes from shared memory, which is read piece by piece.

The constants were fitted to the candidates of fla's gated attention, DeltaNet and retention, for sm_90 on Triton 3.6.
Each kernel that is called hopeless there has at least 122 words a thread in local memory. A lower limit is not safe:
one kernel at 1.25 times its registers spills 6,042 words, but one at 1.38 spills only 24, as some winners do.
"""

import itertools
import json
import math
import re
from dataclasses import dataclass

_NAME = r"%[\w.$-]+"
_LOCATION = re.compile(r" loc\(.*")
_USE = re.compile(rf"({_NAME})(?:#(\d+))?(?![\w.$#-]| = )")
_DEFINITION = re.compile(rf'\s*({_NAME})(?::\d+)? = "?([\w.]+)')
_CARRIED = re.compile(r"iter_args\((.*?)\) -> \((.*)\)")
_FLOATS = re.compile(r"\s*tensor<((?:\d+x)+)b?f(\d+)")
_BLOCKED = re.compile(r"^(#\w+) = #\w+\.blocked<\{(.*)\}>", re.MULTILINE)
_PRODUCT = re.compile(r" : tensor<\d+x(\d+)xb?f(\d+),.* -> tensor<(\d+)x(\d+)x\w+, (#\w+)>")
_HELD_WHOLE = ("tt.load", "tt.dot", "ttng.warp_group_dot", "triton_nvidia_gpu.warp_group_dot")
# Without tensor cores, a thread reads whole rows and columns for a product. `ptxas` holds about this share at once.
_SHARE_OF_OPERANDS = 1 / 3


@dataclass
class _Tensor:
    """A value, with the line that defines it and the last line that needs it."""

    bits: int
    first: int
    last: int


def estimate(ttgir: str, threads: int) -> int:
    """The most 32-bit registers that one of `threads` needs at any point. 0 if that is not known."""
    if "warp_specialize" in ttgir:  # Each group of warps then has a limit of its own.
        return 0
    lines = [_LOCATION.sub("", line) for line in ttgir.splitlines() if line.startswith(" ")]
    changes = [0] * (len(lines) + 1)
    for tensor in _tensors(lines):
        changes[tensor.first] += tensor.bits
        changes[tensor.last] -= tensor.bits
    layouts = dict(_BLOCKED.findall(ttgir))
    alive = zip(itertools.accumulate(changes), lines, strict=False)
    return max((bits // threads + _operand_bits(line, layouts) for bits, line in alive), default=0) // 32


def _tensors(lines: list[str]) -> list[_Tensor]:
    """Follows the values through the lines. Regions reuse names, and the latest definition is the one in scope."""
    tensors: list[_Tensor] = []
    by_name: dict[str, list[_Tensor]] = {}
    regions: list[tuple[int, str, list[_Tensor]]] = []  # Those that are open: line, text, and outer values used inside.

    def define(name: str, types: list[str], number: int, most_bits: float = math.inf) -> None:
        by_name[name] = [_Tensor(int(min(_bits(each), most_bits)), number, number) for each in types]
        tensors.extend(by_name[name])

    for number, line in enumerate(lines):
        definition = _DEFINITION.match(line)
        uses = _USE.findall(line, definition.end() if definition else 0)
        operands = [
            tensor for name, index in dict.fromkeys(uses) for tensor in by_name.get(name, [])[int(index or 0) :][:1]
        ]
        for tensor in operands:
            tensor.last = number
            for start, opening, used in regions:
                if tensor.first < start and " scf.for " in opening:
                    used.append(tensor)
        if line.endswith("{"):
            if not line.lstrip().startswith("}"):
                regions.append((number, line, []))
            if carried := _CARRIED.search(line):
                for name, kind in zip(re.findall(f"({_NAME}) = ", carried[1]), _split(carried[2]), strict=False):
                    define(name, [kind], number)
        elif line.lstrip().startswith("}") and regions:
            _, opening, used = regions.pop()
            for tensor in used:  # Every turn of the loop needs it.
                tensor.last = number
            if definition := _DEFINITION.match(opening):
                define(definition[1], _result_types(line if " -> " in line else opening), number)
        elif definition:
            most_bits = math.inf if definition[2] in _HELD_WHOLE else sum(tensor.bits for tensor in operands)
            define(definition[1], _result_types(line), number, most_bits)
    return tensors


def _operand_bits(line: str, layouts: dict[str, str]) -> int:
    """What one thread holds of the operands of a product that does not use tensor cores."""
    if not (" tt.dot " in line and (product := _PRODUCT.search(line)) and product[5] in layouts):
        return 0
    depth, width, *shape = map(int, product.groups()[:4])
    sizes, threads, warps = map(json.loads, re.findall(r"\[[\d, ]+\]", layouts[product[5]])[:3])
    rows_and_columns = sum(max(sizes[axis], shape[axis] // (threads[axis] * warps[axis])) for axis in (0, 1))
    return int(rows_and_columns * depth * width * _SHARE_OF_OPERANDS)


def _result_types(line: str) -> list[str]:
    if " -> " in line:
        return _split(line.rpartition(" -> ")[2].removeprefix("("))
    if " arith.cmp" in line:
        return []
    found = _split(line.rpartition(" : ")[2].rpartition(" to ")[2])
    if " tt.load " in line:  # Only the type of its pointers is printed.
        return [found[0].replace("!tt.ptr<", "")]
    return found[-1:] if " arith.select " in line else found


def _split(types: str) -> list[str]:
    parts, depth, start = [], 0, 0
    for at, character in enumerate(types):
        depth += (character == "<") - (character == ">")
        if character == "," and depth <= 0:
            parts.append(types[start:at])
            start = at + 1
    return [*parts, types[start:]]


def _bits(kind: str) -> int:
    found = _FLOATS.match(kind)
    return math.prod(map(int, found[1].split("x")[:-1])) * int(found[2]) if found else 0
