"""Reads from a graph what torch's key leaves out: its operators, the result of each node, and its dynamic sizes."""

import sys
from collections.abc import Iterable
from typing import Any

import torch

from ...autotune.results import stable_repr
from .plain import origin

# Of a node's `meta`, besides its result. They shape the code.
_NOTES = ("custom", "should_fallback", "user_visible_output_idxs", "eager_input_vals")
_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


class GraphContents:
    """A graph with its subgraphs. `result` is the key under which a node's `meta` has its result."""

    def __init__(self, module: Any, result: str) -> None:
        self.modules = [each for each in module.modules() if isinstance(each, torch.fx.GraphModule)]
        self.lines: list[str] = []
        self.operators: set[str] = set()  # Also those that were decomposed.
        self.custom_operators: set[str] = set()
        self.devices: set[str] = set()
        self.gpus: list[int] = []  # In the order in which they appear. `lines` has a GPU's place here, not its index.
        self.texts: set[str] = set()  # The strings among the nodes' arguments.
        self.computes_on_cpu = False
        self.objects: list[Any] = []  # Results of other kinds than plain tensors and numbers.
        self._expressions: dict[Any, str] = {}
        self._symbols: dict[Any, Any] = {}  # Each with its `ShapeEnv`.
        for node in (node for each in self.modules for node in each.graph.nodes):
            self._add(node, result)

    def is_static(self) -> bool:
        return not self._symbols

    def ranges(self) -> list[str]:
        return sorted(f"{symbol} in {shapes.var_to_range.get(symbol)}" for symbol, shapes in self._symbols.items())

    def sizes(self) -> dict[str, int]:
        """The value that each dynamic size has now, for which Inductor chooses block sizes and splits reductions."""
        sizes = {}
        for symbol, shapes in self._symbols.items():
            values = shapes.backed_var_to_val if hasattr(shapes, "backed_var_to_val") else shapes.var_to_val
            if symbol in values and values[symbol].is_Integer:
                sizes[str(symbol)] = int(values[symbol])
        return dict(sorted(sizes.items()))

    def _add(self, node: Any, result: str) -> None:
        # `auto_functionalized` and `with_effects` take their operator as an argument.
        called: list[Any] = [
            each for each in (node.target, *node.args[:2]) if isinstance(each, torch._ops.OperatorBase)
        ]
        for operator in filter(None, [*called, node.meta.get("original_aten")]):
            self._add_operator(operator)
        # Inductor assumes that a custom operator's result is aligned as its fake's is.
        with_offset = any(map(origin.is_custom_operator, called))
        self.lines.append(self._text(node.meta.get(result), with_offset))
        self.lines += [f"{name}: {self._text(node.meta[name])}" for name in _NOTES if name in node.meta]
        torch.fx.node.map_aggregate((node.args, node.kwargs), self._add_argument)
        if "kernel_idx" in node.kwargs:
            self.lines.append(_tuner_options(node.kwargs["kernel_idx"]))

    def _add_argument(self, value: Any) -> None:
        if isinstance(value, str):
            self.texts.add(value)
        elif isinstance(value, torch.device):
            self._device(value)

    def _add_operator(self, operator: Any) -> None:
        """By name, since a node's `meta` may hold a copy."""
        if str(operator) in self.operators:
            return
        self.operators.add(str(operator))
        if hasattr(operator, "_schema"):
            self.lines.append(f"{operator._schema} {sorted(map(str, operator.tags))}")
        if origin.is_custom_operator(operator):
            self.custom_operators.add(str(operator))

    def _text(self, value: Any, with_offset: bool = False) -> str:
        if isinstance(value, torch.Tensor):
            return self._tensor(value, with_offset)
        if isinstance(value, _SYMBOLIC):
            return self._expression(value.node)
        if isinstance(value, list | tuple):
            return self._joined(value, with_offset)
        if isinstance(value, dict):
            return self._joined(sorted(value.items(), key=lambda item: str(item[0])), with_offset)
        if isinstance(value, torch.device):
            return self._device(value)
        if not isinstance(value, int | float | str | None | torch.dtype):
            self.objects.append(value)
        return stable_repr(value)

    def _joined(self, values: Iterable[Any], with_offset: bool = False) -> str:
        return f"({', '.join(self._text(value, with_offset) for value in values)})"

    def _tensor(self, tensor: torch.Tensor, with_offset: bool) -> str:
        self.devices.add(tensor.device.type)
        self.computes_on_cpu |= tensor.device.type == "cpu" and tensor.dim() > 0
        layout: Any = tensor.layout
        if hasattr(tensor, "__tensor_flatten__"):
            self.objects.append(tensor)
            layout = [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]
        elif tensor.layout is torch.strided:
            layout = (*tensor.stride(), tensor.storage_offset()) if with_offset else tensor.stride()
        return f"{tensor.dtype} {self._device(tensor.device)} {self._joined(tensor.shape)} {self._text(layout)}"

    def _device(self, device: torch.device) -> str:
        if device.type != "cuda" or device.index is None:
            return str(device)
        if device.index not in self.gpus:
            self.gpus.append(device.index)
        return f"GPU {self.gpus.index(device.index)}"

    def _expression(self, node: Any) -> str:
        if not hasattr(node, "shape_env"):  # The ragged size of a nested tensor.
            return str(node)
        if node._expr not in self._expressions:  # Printing is slow, and a graph has few distinct sizes.
            self._expressions[node._expr] = str(node.expr)
            self._symbols |= dict.fromkeys(node.expr.free_symbols, node.shape_env)
        return self._expressions[node._expr]


def _tuner_options(index: int) -> str:
    """The key has a user's Triton kernel and its configs, but not what its tuner resets."""
    kernel = sys.modules["torch._higher_order_ops.triton_kernel_wrap"].kernel_side_table.get_kernel(index)
    return stable_repr(
        [getattr(kernel, name, None) for name in ("reset_to_zero", "restore_value", "do_not_specialize")]
    )
