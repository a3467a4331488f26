"""For `verify=True`: the parts of a graph, or of an entry of AOTAutograd's, that are equal in a healthy job."""

import re
from typing import Any

from ..cache_dir import codecache

# Comments, the folders of generated files, and the numbers that a process gives to the user's Triton kernels.
_NOISE = re.compile(r"""(^|\s)#(\s.*|$)|/[^\s"']*/(?=c[a-z2-7]{51})|(?<=kernel_idx = )\d+|(?<=args_idx = )\d+""")
_BENCHMARK_STUB = re.compile(r"^def (get_args|benchmark_compiled_module)\(", re.MULTILINE)


def of_graph(graph: Any, *, same_sizes: bool) -> dict[str, list[str]]:
    """Inductor's choices follow the exact dynamic sizes. If those differ, only what precedes them can be compared."""
    if not same_sizes:
        return {"graph": _lines(getattr(graph, "inductor_post_grad_graph_str", None))}  # torch 2.7 keeps none.
    code = graph.source_code
    stub = _BENCHMARK_STUB.search(code, max(0, code.rfind("def call(")))
    constants = {name: value for name, value in (graph.constants or {}).items() if not value.is_meta}
    return {
        "code": _lines(code[: stub.start()] if stub else code),
        "constant": [
            f"{name}: {codecache().sha256_hash(repr(value.tolist()).encode())}" for name, value in constants.items()
        ],
    }


def of_trace(entry: Any) -> dict[str, list[str]]:
    return {"forward": _lines(entry.aot_forward_graph_str), "backward": _lines(entry.aot_backward_graph_str)}


def guards_hold(saved: Any, inputs: Any) -> bool:
    """Whether torch's look-up would take it. No guard is added."""
    cache = codecache().FxGraphCache
    sizes = [size.node.hint for size in cache._filter_backed_symints(inputs)]
    return not saved.guards_expr or bool(cache._get_shape_env().evaluate_guards_expression(saved.guards_expr, sizes))


def _lines(text: str | None) -> list[str]:
    lines = (_NOISE.sub("", line).strip() for line in (text or "").splitlines())
    return [line for line in lines if line]
