"""Times each fusion and each half of a sharded pass, beside its floor or the plain call."""

import argparse
import csv
import functools
import math
import tempfile
from pathlib import Path
from statistics import geometric_mean

import compare
import torch
from compare import Row

LEAST_LARGE_BYTES = 16 << 20
HALVES = "moments,given_forward,sums,given_backward"
COLUMNS = ["name", "kind", "dtype", "layout", "shape", "groups", "activation", "variant"]
PADDED = [
    "bn_1d_conformer,batch,float16,channels_first,32x512x375,,silu,",
    "in_wav2vec2,instance,float16,channels_first,8x512x31999,,,",
    "in_wav2vec2_gelu,instance,float32,channels_first,8x512x31999,,gelu,",
]


def listed_cases() -> list[Row]:
    rows = []
    for path in compare.LISTS[:2]:
        with path.open() as file:
            rows += [{"variant": ""} | row for row in csv.DictReader(file)]
    return rows


def is_large(row: Row) -> bool:
    elements = math.prod(map(int, row["shape"].split("x")))
    return bool(elements * getattr(torch, row["dtype"]).itemsize > LEAST_LARGE_BYTES)


def measure(
    programs: Path, cases: list[Row], fusion: str, passes: str = "forward,backward"
) -> list[Row]:
    with tempfile.NamedTemporaryFile("w") as file:
        writer = csv.DictWriter(file, COLUMNS)
        writer.writeheader()
        writer.writerows(case | {"variant": case["variant"] + fusion} for case in cases)
        file.flush()
        return compare.rows_from(
            [Path(file.name)], programs / "kernel_bench", "--passes", passes, "--cases"
        )


def table(title: str, rows: list[Row], baselines: list[Row] | None = None) -> list[str]:
    """Gives each time divided by its baseline's, or else by its floor."""
    ratios: dict[str, dict[str, float]] = {}
    for i, row in enumerate(rows):
        other = baselines[i]["normd_us"] if baselines else row["floor_us"]
        ratios.setdefault(row["pass"], {})[row["name"]] = float(row["normd_us"]) / float(other)
    lines = ["", f"## {title}", "", "| case | " + " | ".join(ratios) + " |"]
    lines.append("|---|" + "--:|" * len(ratios))
    for name in dict.fromkeys(row["name"] for row in rows):
        lines.append(
            f"| {name} | " + " | ".join(f"{one[name]:.2f}" for one in ratios.values()) + " |"
        )
    means = (f"**{geometric_mean(one.values()):.2f}**" for one in ratios.values())
    return [*lines, "| **geometric mean** | " + " | ".join(means) + " |"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bin", type=Path, required=True, help="where kernel_bench is")
    parser.add_argument("--out", type=Path, default=Path("docs/results"))
    args = parser.parse_args()
    run, cases = functools.partial(measure, args.bin), listed_cases()
    layers = [row for row in cases if row["kind"] in ("layer", "rms") and is_large(row)]
    groups = [row for row in cases if row["kind"] == "group"]
    per_sample = [row for row in cases if row["kind"] in ("group", "instance")]
    images = [row for row in cases if row["name"].startswith(("bn_resnet", "bn_nchw"))]
    padded = list(csv.DictReader(PADDED, COLUMNS))
    lines = [
        f"# Fusions on {torch.cuda.get_device_name()}",
        *table("A skip before layer or RMS norm, divided by its floor", run(layers, "+skip")),
        *table(
            "The halves of a sharded pass, each divided by its floor",
            run(list(filter(is_large, per_sample)), "", HALVES),
        ),
    ]
    for title, some, fusion in [
        ("A time embedding", groups, "+embedding"),
        ("Parameters for each sample", per_sample, "+per_sample"),
        ("Lengths", padded, "+lengths"),
    ]:
        lines += table(f"{title}, divided by the plain call", run(some, fusion), run(some, ""))
    relu, relu6, hardswish = (
        run([row | {"activation": name} for row in images], "")
        for name in ("relu", "relu6", "hardswish")
    )
    lines += table("ReLU6, divided by ReLU", relu6, relu)
    lines += table("Hard swish, divided by ReLU", hardswish, relu)
    args.out.mkdir(parents=True, exist_ok=True)
    (args.out / "fusions.md").write_text("\n".join(lines) + "\n")
    print("\n".join(lines))


if __name__ == "__main__":
    main()
