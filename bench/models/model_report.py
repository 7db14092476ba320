"""The table and the chart of a run of model_bench.py."""

from pathlib import Path
from typing import NamedTuple

from matplotlib.figure import Figure

EAGER = "eager"
COMPILED = "torch.compile"
NORMD_PLAIN = "normd, no options"
NORMD = "normd"
NORMD_COMPILED = "normd and torch.compile"


class Timing(NamedTuple):
    model: str
    variant: str
    channels_last: bool
    milliseconds: float
    #: The most that a step takes, beyond the weights and the input.
    peak_bytes: int


def _fastest(timings: list[Timing]) -> dict[str, dict[str, Timing]]:
    """By model and variant, in the faster of the layouts that were timed."""
    best: dict[str, dict[str, Timing]] = {timing.model: {} for timing in timings}
    for timing in sorted(timings, key=lambda one: -one.milliseconds):
        best[timing.model][timing.variant] = timing
    return best


def _markdown(heads: list[str], rows: list[list[str]]) -> list[str]:
    lines = ["| " + " | ".join(cells) + " |" for cells in (heads, *rows)]
    return ["", lines[0], "|---|" + "--:|" * (len(heads) - 1), *lines[1:], ""]


def table(title: str, timings: list[Timing], host: list[tuple[str, float, float]]) -> str:
    best = _fastest(timings)
    lines = [
        f"# {title}",
        "",
        "A speed-up is the other's time, in its faster layout, divided by normd's.",
    ]
    lines += _markdown(
        ["Model", "Speed-up on eager", "Speed-up on `torch.compile`"],
        [
            [model]
            + [
                f"{own[other].milliseconds / own[NORMD].milliseconds:.2f}×" if other in own else ""
                for other in (EAGER, COMPILED)
            ]
            for model, own in best.items()
        ],
    )
    lines += ["Each cell has the milliseconds of one step, and its peak memory in GiB."]
    order = [EAGER, COMPILED, NORMD_PLAIN, NORMD, NORMD_COMPILED]
    columns = sorted({(order.index(one.variant), one.channels_last) for one in timings})
    cells = {
        (one.model, order.index(one.variant), one.channels_last): (
            f"{one.milliseconds:.1f} ({one.peak_bytes / 2**30:.1f})"
        )
        for one in timings
    }
    lines += _markdown(
        ["Model", *(order[index] + ", channels-last" * last for index, last in columns)],
        [[model, *(cells.get((model, *column), "") for column in columns)] for model in best],
    )
    lines += ["These are the host's microseconds for one small call with no gradient."]
    lines += _markdown(
        ["Layer", "torch.nn", "normd", "normd's time divided by torch.nn's"],
        [
            [name, f"{theirs:.1f}", f"{ours:.1f}", f"{ours / theirs:.2f}"]
            for name, theirs, ours in host
        ],
    )
    return "\n".join(lines)


def draw(timings: list[Timing], path: Path) -> None:
    best = _fastest(timings)
    figure = Figure(figsize=(10, 4.2), layout="constrained")
    time_axes, memory_axes = figure.subplots(1, 2, sharey=True)
    for offset, (variant, color) in enumerate(
        [(EAGER, "0.7"), (COMPILED, "0.4"), (NORMD, "#0b6bcb")]
    ):
        rows = [(row, own[variant]) for row, own in enumerate(best.values()) if variant in own]
        places = [row + (offset - 1) * 0.27 for row, _ in rows]
        for axes, values in (
            (time_axes, [one.milliseconds for _, one in rows]),
            (memory_axes, [one.peak_bytes / 2**30 for _, one in rows]),
        ):
            bars = axes.barh(places, values, 0.25, color=color, label=variant)
            axes.bar_label(bars, fmt="%.1f", padding=2, fontsize=8)
    time_axes.set_yticks(range(len(best)), list(best))
    time_axes.invert_yaxis()
    time_axes.set_xlabel("milliseconds for one step (less is better)")
    memory_axes.set_xlabel("peak memory of a step in GiB")
    time_axes.legend(loc="lower right", frameon=False)
    for axes in (time_axes, memory_axes):
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=90)
