"""Reads and writes torch's saved graphs for another device, without touching the one that they were made for."""

import copyreg
import io
import pickle
import sys
from typing import Any

import torch


def load(data: bytes, target: int) -> Any:
    """Puts the GPU's tensors on the target. `pickle.loads` would open a context on another rank's device."""

    def place(storage: Any, location: str) -> Any:
        return storage.cuda(target) if location.startswith("cuda") else None

    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            if (module, name) == ("torch.storage", "_load_from_bytes"):
                return lambda data: torch.load(io.BytesIO(data), map_location=place, weights_only=False)
            return super().find_class(module, name)

    return Unpickler(io.BytesIO(data)).load()


def dump(saved: Any, source: int, target: int) -> bytes:
    """Objects of four classes hold the index, wherever in the graph they are."""
    inductor = sys.modules["torch._inductor"]
    properties, box = inductor.runtime.hints.DeviceProperties, inductor.cudagraph_utils.BoxedDeviceIndex
    binaries = inductor.triton_bundler.TritonKernelArtifacts

    def moved(index: int | None) -> int | None:
        return target if index == source else index

    pickler = pickle.Pickler(buffer := io.BytesIO())
    pickler.dispatch_table = copyreg.dispatch_table | {
        torch.device: lambda each: (
            (torch.device, ("cuda", moved(each.index))) if each.type == "cuda" else each.__reduce__()
        ),
        properties: lambda each: (properties, tuple(each._replace(index=moved(each.index)))),
        box: lambda each: (box, (moved(each.value),)),
        binaries: lambda each: (binaries, (each.kernel_hash, moved(each.device), each.artifacts)),
    }
    pickler.dump(saved)
    return buffer.getvalue()
