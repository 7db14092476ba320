"""The table and the chart of a benchmark run."""

import itertools
from pathlib import Path
from statistics import geometric_mean

from matplotlib.figure import Figure

Row = dict[str, str]
PASSES = ("forward", "backward")


def _best_peer(row: Row, *left_out: str) -> float:
    others = ("copy_us", "floor_us", "normd_us", *left_out)
    peers = (key for key in row if key.endswith("_us") and key not in others)
    return min(float(row[key]) for key in peers if row[key])


def _summary(rows: list[Row]) -> str:
    def speed_up(*left_out: str) -> float:
        return geometric_mean(_best_peer(row, *left_out) / float(row["normd_us"]) for row in rows)

    text = f"On the geometric mean, normd is {speed_up():.2f}× as fast as the best peer"
    if "floor_us" not in rows[0]:
        return text + "."
    ratio = geometric_mean(float(row["normd_us"]) / float(row["floor_us"]) for row in rows)
    return (
        f"{text}, and takes {ratio:.2f}× the floor.\n"
        f"Without cuDNN's graph API, the speed-up is {speed_up('cudnn_graph_us'):.2f}×."
    )


def table(rows: list[Row], title: str) -> str:
    lines = [
        f"# {title}",
        "",
        "Times are in µs. Speed-up is the best peer's time divided by normd's.",
    ]
    for cases, name in itertools.product(dict.fromkeys(row["list"] for row in rows), PASSES):
        chosen = [row for row in rows if (row["list"], row["pass"]) == (cases, name)]
        times = [key for key in rows[0] if key.endswith("_us") and key != "copy_us"]
        times = [key for key in times if any(row[key] for row in chosen)]
        heads = ["case", *(key.removesuffix("_us") for key in times), "speed-up"]
        lines += ["", f"## {cases}, {name}", "", _summary(chosen), ""]
        lines += ["| " + " | ".join(heads) + " |", "|---|" + "--:|" * (len(heads) - 1)]
        for row in chosen:
            cells = [f"{float(row[key]):.1f}" if row[key] else "" for key in times]
            gain = _best_peer(row) / float(row["normd_us"])
            lines.append("| " + " | ".join([row["name"], *cells, f"{gain:.2f}"]) + " |")
    return "\n".join(lines) + "\n"


def draw(rows: list[Row], path: Path) -> None:
    figure = Figure(figsize=(10, 1.5 + len(rows) / 8), layout="constrained")
    for axes, name in zip(figure.subplots(1, 2, sharey=True), PASSES, strict=True):
        chosen = [row for row in reversed(rows) if row["pass"] == name]
        cases = [row["name"] for row in chosen]
        ours = [float(row["normd_us"]) / float(row["floor_us"]) for row in chosen]
        theirs = [_best_peer(row) / float(row["floor_us"]) for row in chosen]
        axes.hlines(cases, ours, theirs, color="0.8", zorder=1)
        axes.scatter(theirs, cases, color="0.45", marker="s", s=22, label="best peer")
        axes.scatter(ours, cases, color="#0b6bcb", label="normd")
        axes.axvline(1, color="0.2", linewidth=0.8)
        axes.set(title=name, xscale="log", xlabel="time divided by the floor (less is better)")
        ticks = [tick for tick in (1, 1.5, 2, 3, 5, 10) if tick < 1.3 * max(ours + theirs)]
        axes.set_xticks(ticks, [f"{tick}×" for tick in ticks])
        axes.minorticks_off()
        axes.legend(loc="upper right", frameon=False)
    figure.savefig(path, dpi=90)
