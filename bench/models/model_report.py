"""The tables and the chart of a run of model_bench.py."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

from matplotlib.figure import Figure
from variants import BACKEND, EAGER, INDUCTOR, OPTIONS, PLAIN, Facts, Variant


class Timing(NamedTuple):
    model: str
    variant: Variant
    milliseconds: float
    facts: Facts

    @property
    def row(self) -> str:
        return self.model + " in a CUDA graph" * self.variant.graphed

    @property
    def is_wrong(self) -> bool:
        """Against float32, normd may be little further off than PyTorch's own 16-bit run."""
        return self.variant.way not in (EAGER, INDUCTOR) and not self.facts.error <= 1.5


def _fastest(timings: Iterable[Timing], way: str) -> dict[str, Timing]:
    """For each row, the way's timing in its faster layout."""
    own = [one for one in timings if one.variant.way == way and not one.variant.baseline]
    return {one.row: one for one in sorted(own, key=lambda one: -one.milliseconds)}


def _markdown(heads: list[str], rows: list[list[str]]) -> list[str]:
    lines = ["| " + " | ".join(cells) + " |" for cells in (heads, *rows)]
    return ["", lines[0], "|---|" + "--:|" * (len(heads) - 1), *lines[1:], ""]


def _speed_ups(timings: list[Timing], rows: list[str]) -> list[str]:
    columns: list[tuple[str, str, str, Callable[[Timing], float]]] = [
        ("`accelerate` with options, on eager", OPTIONS, EAGER, lambda one: one.milliseconds),
        ("`accelerate`, on eager, in peak memory", PLAIN, EAGER, lambda one: one.facts.peak_bytes),
        ("The back end, on `torch.compile`", BACKEND, INDUCTOR, lambda one: one.milliseconds),
        ("The same, in GPU time", BACKEND, INDUCTOR, lambda one: one.facts.gpu_milliseconds),
        (
            "The same, in the first step",
            BACKEND,
            INDUCTOR,
            lambda one: one.facts.first_step_seconds,
        ),
        ("The same, in peak memory", BACKEND, INDUCTOR, lambda one: one.facts.peak_bytes),
    ]
    cells: dict[str, dict[str, str]] = {}
    for head, way, other, value in columns:
        ours, theirs = _fastest(timings, way), _fastest(timings, other)
        if both := ours.keys() & theirs.keys():
            cells[head] = {row: f"{value(theirs[row]) / value(ours[row]):.2f}×" for row in both}
    table = [[row, *(column.get(row, "") for column in cells.values())] for row in rows]
    return [
        "Each figure is the other's divided by normd's, with both in their faster layouts.",
        *_markdown(["Model", *cells], table),
    ]


def _steps(timings: list[Timing], rows: list[str]) -> list[str]:
    def head(variant: Variant) -> str:
        return (
            "baseline's " * bool(variant.baseline)
            + variant.way
            + ", channels-last" * variant.channels_last
        )

    cells = {
        (one.row, head(one.variant)): f"{one.milliseconds:.1f} ({one.facts.gpu_milliseconds:.1f})"
        for one in timings
    }
    heads = list(dict.fromkeys(head(one.variant) for one in timings))
    table = [[row, *(cells.get((row, one), "") for one in heads)] for row in rows]
    return [
        "These are a step's milliseconds by the clock, and in brackets the GPU's busy time.",
        *_markdown(["Model", *heads], table),
    ]


def page(title: str, timings: list[Timing], host: list[tuple[str, float, float]]) -> str:
    rows = list(dict.fromkeys(one.row for one in timings))
    lines = [f"# {title}", "", *_speed_ups(timings, rows), *_steps(timings, rows)]
    if host:
        lines += [
            "These are the host's microseconds for a small call, with no gradient unless said."
        ]
        table = [
            [name, f"{theirs:.1f}", f"{ours:.1f}", f"{ours / theirs:.2f}"]
            for name, theirs, ours in host
        ]
        lines += _markdown(
            ["Work", "torch.nn", "normd", "normd's time divided by torch.nn's"], table
        )
    return "\n".join(lines)


def draw(timings: list[Timing], path: Path) -> None:
    rows = list(dict.fromkeys(one.model for one in timings))
    figure = Figure(figsize=(10, 1 + 0.62 * len(rows)), layout="constrained")
    axes = figure.subplots()
    colors = {EAGER: "0.75", OPTIONS: "#8bb8e8", INDUCTOR: "0.4", BACKEND: "#0b6bcb"}
    for offset, (way, color) in enumerate(colors.items()):
        best = (_fastest(timings, PLAIN) if way == OPTIONS else {}) | _fastest(timings, way)
        shown = [row for row in rows if row in best]
        places = [rows.index(row) + (offset - 1.5) * 0.21 for row in shown]
        bars = axes.barh(
            places, [best[row].milliseconds for row in shown], 0.2, color=color, label=way
        )
        axes.bar_label(bars, fmt="%.1f", padding=2, fontsize=7)
    axes.set_yticks(range(len(rows)), rows)
    axes.invert_yaxis()
    axes.set_xlabel("milliseconds for one step (less is better)")
    axes.legend(loc="center right", frameon=False)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=90)
