"""The table and the chart of a benchmark run."""

from pathlib import Path
from statistics import geometric_mean

from matplotlib.figure import Figure

Row = dict[str, str]
PASSES = ("forward", "backward")


def _best_peer(row: Row, *left_out: str) -> float:
    others = ("copy_us", "normd_us", *left_out)
    peers = (key for key in row if key.endswith("_us") and key not in others)
    return min(float(row[key]) for key in peers if row[key])


def table(rows: list[Row], title: str) -> str:
    times = [key for key in rows[0] if key.endswith("_us")]
    lines = [f"# {title}", "", "Times are in µs. Speed-up is the best peer's time over normd's."]
    for name in PASSES:
        chosen = [row for row in rows if row["pass"] == name]
        gains = [_best_peer(row) / float(row["normd_us"]) for row in chosen]
        summary = f"Geometric mean: {geometric_mean(gains):.2f}× as fast as the best peer"
        if "copy_us" in times:
            ratio = geometric_mean(float(r["normd_us"]) / float(r["copy_us"]) for r in chosen)
            summary += f", and {ratio:.2f}× the copy's time"
            like = (_best_peer(r, "cudnn_graph_us") / float(r["normd_us"]) for r in chosen)
            summary += f".\nWithout cuDNN's graph API, the speed-up is {geometric_mean(like):.2f}×"
        heads = ["case", *(key.removesuffix("_us") for key in times), "speed-up"]
        lines += ["", f"## {name.capitalize()}", "", summary + ".", ""]
        lines += ["| " + " | ".join(heads) + " |", "|---|" + "--:|" * (len(heads) - 1)]
        for row, gain in zip(chosen, gains, strict=True):
            cells = [f"{float(row[key]):.1f}" if row[key] else "" for key in times]
            lines.append("| " + " | ".join([row["name"], *cells, f"{gain:.2f}"]) + " |")
    return "\n".join(lines) + "\n"


def draw(rows: list[Row], path: Path) -> None:
    figure = Figure(figsize=(10, 1.5 + len(rows) / 8), layout="constrained")
    for axes, name in zip(figure.subplots(1, 2, sharey=True), PASSES, strict=True):
        chosen = [row for row in reversed(rows) if row["pass"] == name]
        cases = [row["name"] for row in chosen]
        ours = [float(row["normd_us"]) / float(row["copy_us"]) for row in chosen]
        theirs = [_best_peer(row) / float(row["copy_us"]) for row in chosen]
        axes.hlines(cases, ours, theirs, color="0.8", zorder=1)
        axes.scatter(theirs, cases, color="0.45", marker="s", s=22, label="best peer")
        axes.scatter(ours, cases, color="#0b6bcb", label="normd")
        axes.axvline(1, color="0.2", linewidth=0.8)
        axes.set(title=name, xscale="log", xlabel="time over a plain copy's (less is better)")
        ticks = [tick for tick in (1, 1.5, 2, 3, 5, 10) if tick < 1.3 * max(ours + theirs)]
        axes.set_xticks(ticks, [f"{tick}×" for tick in ticks])
        axes.minorticks_off()
        axes.legend(loc="upper right", frameon=False)
    figure.savefig(path, dpi=90)
