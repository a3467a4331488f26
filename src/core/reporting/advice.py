"""The next things to try for a quicker start, from a rank's figures."""

import re

from ..report import Figures
from ..settings import Settings

_WORTH_A_HINT_S = 5.0
_WORTH_TRACING_LESS_S = 2.0
_MAX_HINTS = 5


def advice_for(
    figures: Figures, settings: Settings, *, has_archive: bool, block: tuple[str, int] | None = None
) -> tuple[str, ...]:
    """`block` is the name of a class that the traced model repeats, and how often."""
    hints = [
        f"mark the sizes that vary in {name} as dynamic, or raise torch._dynamo.config.recompile_limit"
        for name in figures.eager
    ]
    for late in figures.late:
        if changed := re.match(r"(\w+) changed from \d+(?: \(.*?\))? to \d", late.cause):
            hints.append(f"pad or bucket the argument {changed[1]} of {late.name}")
        elif changed := re.match(r"tensor '(.+?)' size mismatch at index (\d+)", late.cause):
            hints.append(f"pad dimension {changed[2]} of {changed[1]} in {late.name}, or mark it as dynamic")
    compiling_s = sum(start.compiling_s + start.timing_s for start in figures.starts)
    tracing_s, lowering_s = figures.tracing_s, figures.lowering_s
    if block and tracing_s > max(_WORTH_TRACING_LESS_S, lowering_s, figures.working_s - tracing_s - lowering_s):
        hints.append(
            f"compile block by block: call .compile() on each of the {block[1]} {block[0]} modules instead of "
            "compiling the whole model, so that one is traced for all"
        )
    building_s = compiling_s + sum(start.lowering_s for start in figures.starts)
    has_built = figures.compiled or figures.tuned or figures.lowered or not figures.graph_hits
    if building_s > _WORTH_A_HINT_S and has_built and not has_archive:
        hints.append("set archive to a shared folder or bucket, so that jobs on new nodes start warm")
    is_eager = not any(start.tracing_s for start in figures.starts)
    if compiling_s > _WORTH_A_HINT_S and figures.tuned > 1 and is_eager and not settings.background_tuning:
        first = "" if settings.warmup else "warmup=True, to compile all of a step's candidates at once, or "
        hints.append(f"set {first}background_tuning=True, to train while tuning")
    return tuple(dict.fromkeys(hints))[:_MAX_HINTS]
