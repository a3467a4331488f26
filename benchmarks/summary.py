"""Turns the rows of `cold_start.py` into tables and a chart.

python benchmarks/summary.py benchmarks/results.jsonl --chart docs/reference/cold-start.svg
"""

import argparse
import json
import math
import statistics
import sys
from collections import defaultdict
from pathlib import Path
from typing import Any

sys.path[:0] = [str(Path(__file__).resolve().parent.parent / "examples")]

from one_rank import MODES
from workloads import WORKLOADS

Row = dict[str, Any]

_COLUMNS = {
    "wall_s": ("First step, s", ".1f"),
    "tuned_s": ("Last winner, s", ".1f"),
    "cpu_s": ("CPU s", ".0f"),
    "compiles": ("Compiles", ".0f"),
    "processes": ("Processes", ".0f"),
    "memory_gb": ("Memory, GB", ".1f"),
    "step_ms": ("Later step, GPU ms", ".3f"),
    "split_keys": ("Keys with several winners", ".0f"),
    "programs": ("Distinct programs", ".0f"),
}
_LOSS_TOLERANCE = 1e-4  # Different winners may add in a different order.


def medians(rows: list[Row]) -> dict[str, list[Row]]:
    """For each workload, one row for each way of running it."""
    repeats = defaultdict(list)
    for row in rows:
        repeats[row["workload"], row["warm"], list(MODES).index(row["mode"]), -row["ranks"]].append(row)
    workloads = defaultdict(list)
    for key in sorted(repeats, key=lambda key: (list(WORKLOADS).index(key[0]), key)):
        values = {name: [row[name] for row in repeats[key] if row.get(name) is not None] for name in _COLUMNS}
        middle = {name: statistics.median(found) if found else None for name, found in values.items()}
        workloads[key[0]].append(repeats[key][0] | middle | {"runs": len(repeats[key])})
    return workloads


def label(row: Row) -> str:
    title = "stock" if (row["mode"], row["ranks"]) == ("stock", 1) else MODES[row["mode"]].title
    again = ", new nodes" if MODES[row["mode"]].archived else ", warm"
    return f"{title}, {row['ranks']} rank{'s' * (row['ranks'] > 1)}{again * row['warm']}"


def tables(rows: list[Row]) -> str:
    lines = []
    for workload, found in medians(rows).items():
        columns = {name: column for name, column in _COLUMNS.items() if any(row[name] is not None for row in found)}
        head = [WORKLOADS[workload].title, "Runs", *(title for title, _ in columns.values())]
        lines += [f"| {' | '.join(head)} |", "|---" + "|--:" * (len(head) - 1) + "|"]
        for row in found:
            cells = ("" if row[name] is None else format(row[name], style) for name, (_, style) in columns.items())
            lines.append(f"| {' | '.join([label(row), str(row['runs']), *cells])} |")
        lines.append("")
    return "\n".join(lines)


def broken_promises(rows: list[Row]) -> list[str]:
    """With the library, no kernel is compiled twice, every key has one winner, and the loss is that of stock."""
    stock_loss = {row["workload"]: row["losses"][0] for row in rows if row["mode"] == "stock"}
    problems = []
    for row in (row for row in rows if MODES[row["mode"]].settings is not None):
        expected = stock_loss.get(row["workload"], row["losses"][0])
        checks = {
            "a kernel was compiled twice": row["compiles"] == row["distinct"],
            "a warm run compiled": not (row["warm"] and row["compiles"]),
            "ranks chose different winners": not row["split_keys"],
            "ranks ran different programs": row.get("programs") in (None, 1),
            f"the loss is not {expected}": all(
                math.isclose(x, expected, rel_tol=_LOSS_TOLERANCE) for x in row["losses"]
            ),
        }
        problems += [f"{row['workload']}, {label(row)}: {problem}" for problem, holds in checks.items() if not holds]
    return problems


def chart(rows: list[Row], path: Path) -> None:
    import matplotlib.pyplot as plt

    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "compile-once", "font.size": 10})
    cold = medians([row for row in rows if row["warm"] == MODES[row["mode"]].archived])  # Node caches start empty.
    cold = {workload: found for workload, found in cold.items() if found[0]["mode"] == "stock"} or cold
    heights = [len(found) + 0.4 for found in cold.values()]
    size = (8.5, 0.42 * sum(heights) + 0.7)
    figure, panels = plt.subplots(len(cold), figsize=size, height_ratios=heights, layout="constrained", squeeze=False)
    for panel, (workload, found) in zip(panels[:, 0], cold.items(), strict=True):
        colours = ["#9aa0a6" if MODES[row["mode"]].settings is None else "#1a73e8" for row in found]
        bars = panel.barh(list(map(label, found)), [row["wall_s"] for row in found], color=colours)
        panel.bar_label(bars, fmt="%.1f s", padding=4)
        panel.set_title(WORKLOADS[workload].title, loc="left", fontsize=10, fontweight="bold")
        panel.invert_yaxis()
        panel.margins(x=0.12)
        panel.set_xticks([])
        panel.tick_params(length=0)
        panel.spines[["top", "right", "bottom"]].set_visible(False)
    where = max((row["machine"] for row in rows), key=lambda machine: machine["cores"])  # Stock may have had fewer.
    figure.suptitle(
        f"Time to the end of the first step, from cold caches\nAll ranks share one {where['gpu']} and "
        f"{where['cores']} cores. Each panel has its own scale.",
        fontsize=11,
    )
    figure.savefig(path, facecolor="white", metadata={"Date": None, "Creator": None} if path.suffix == ".svg" else None)


def read(path: Path) -> list[Row]:
    return [json.loads(line) for line in path.read_text().splitlines()]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("--chart", type=Path, help="where to draw the chart (needs matplotlib)")
    options = parser.parse_args()
    rows = read(options.results)
    if options.chart:
        chart(rows, options.chart)
    print(tables(rows), *(problems := broken_promises(rows)), sep="\n")
    return bool(problems)


if __name__ == "__main__":
    sys.exit(main())
