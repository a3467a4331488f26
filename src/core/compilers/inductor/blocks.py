"""Finds a block that a traced model repeats. Compiling the block alone would trace it once."""

from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Any

from ... import patch_table
from ...patches import Patches
from ...utils.faults import Faults

_MIN_REPEATS = 4


class RepeatedBlocks:
    """`found` has the name of the block's class, and how often the largest such graph has it."""

    def __init__(self, faults: Faults) -> None:
        self.found: tuple[str, int] | None = None
        self._faults, self._nodes = faults, 0

    def install(self, patches: Patches) -> None:
        patches.apply(patch_table.TRACED_GRAPH, self._on_graph)

    def _on_graph(self, original: Callable[..., Any], output: Any, graph: Any, /, *args: Any, **kwargs: Any) -> Any:
        with self._faults.guard("looking for repeated blocks", "the report gives no advice on them"):
            self._look_at([node for node in graph.graph.nodes if node.op.startswith("call_")])
        return original(output, graph, *args, **kwargs)

    def _look_at(self, calls: list[Any]) -> None:
        instances: dict[str, set[str]] = defaultdict(set)
        nodes: Counter[str] = Counter()
        for node in calls:
            for path, kind in node.meta.get("nn_module_stack", {}).values():
                if not kind.__module__.startswith("torch.") or kind.__name__.startswith(("Transformer", "Sequential")):
                    instances[kind.__name__].add(path)
                    nodes[kind.__name__] += 1
        # Of those with equal counts the outermost comes first.
        repeated = [(name, count) for name, count in nodes.most_common() if len(instances[name]) >= _MIN_REPEATS]
        for name, count in repeated[:1]:
            if count >= len(calls) / 2 and count > self._nodes:
                self.found, self._nodes = (name, len(instances[name])), count
