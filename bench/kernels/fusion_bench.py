"""Times calls with an addend or with lengths, beside their floor, their peers and plain calls."""

import argparse
import csv
import functools
import importlib.util
import math
import tempfile
from pathlib import Path
from statistics import geometric_mean

import compare
import torch
import torch_peers
from compare import Row
from report import PASSES

LEAST_SKIP_BYTES = 10 << 20
PADDED = [
    "bn_1d_conformer,batch,float16,channels_first,32x512x375,,silu,",
    "in_wav2vec2,instance,float16,channels_first,8x512x31999,,,",
    "in_wav2vec2_gelu,instance,float32,channels_first,8x512x31999,,gelu,",
]


def listed_cases() -> list[Row]:
    rows = []
    for path in compare.LISTS:
        with path.open() as file:
            rows += [{"variant": ""} | row for row in csv.DictReader(file)]
    return rows


def is_large(row: Row) -> bool:
    elements = math.prod(map(int, row["shape"].split("x")))
    return bool(elements * getattr(torch, row["dtype"]).itemsize > LEAST_SKIP_BYTES)


def measure(programs: Path, cases: list[Row], fusion: str) -> list[Row]:
    columns = ["name", "kind", "dtype", "layout", "shape", "groups", "activation", "variant"]
    with tempfile.NamedTemporaryFile("w") as file:
        writer = csv.DictWriter(file, columns)
        writer.writeheader()
        writer.writerows(case | {"variant": case["variant"] + fusion} for case in cases)
        file.flush()
        return compare.rows_from([Path(file.name)], programs / "kernel_bench", "--cases")


def table(title: str, rows: list[Row], baselines: list[str]) -> list[str]:
    """Each baseline names a column of times."""

    def ratio(row: Row, name: str) -> float | None:
        time = row[f"{name}_us"]
        return float(row["normd_us"]) / float(time) if time else None

    def cell(value: float | None) -> str:
        return "" if value is None else f"{value:.2f}"

    lines = ["", f"## {title}", ""]
    heads = ["case", "pass", "normd, µs", *(f"normd ÷ {name}" for name in baselines)]
    lines += ["| " + " | ".join(heads) + " |", "|---|---|" + "--:|" * (len(heads) - 2)]
    for name in PASSES:
        chosen = [row for row in rows if row["pass"] == name]
        for row in chosen:
            cells = [f"{float(row['normd_us']):.1f}", *(cell(ratio(row, b)) for b in baselines)]
            lines.append("| " + " | ".join([row["name"], name, *cells]) + " |")
        known = [[one for row in chosen if (one := ratio(row, b))] for b in baselines]
        means = [f"**{geometric_mean(some):.2f}**" if some else "" for some in known]
        lines.append("| " + " | ".join(["**geometric mean**", name, "", *means]) + " |")
    return lines


def beside_plain(programs: Path, cases: list[Row], fusion: str) -> list[Row]:
    pairs = zip(measure(programs, cases, fusion), measure(programs, cases, ""), strict=True)
    return [fused | {"plain_us": plain["normd_us"]} for fused, plain in pairs]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bin", type=Path, required=True, help="where kernel_bench is")
    parser.add_argument("--out", type=Path, default=Path("docs/results"))
    parser.add_argument("--no-peers", action="store_true")
    args = parser.parse_args()
    cases = listed_cases()
    layers = [row for row in cases if row["kind"] in ("layer", "rms") and is_large(row)]
    groups = [row for row in cases if row["kind"] == "group"]
    padded = list(
        csv.DictReader(PADDED, [*[key for key in cases[0] if key != "variant"], "variant"])
    )
    skips = measure(args.bin, layers, "+skip")
    peers: compare.Peers = {}
    if not args.no_peers:
        peers["compiled"] = functools.partial(torch_peers.on_gpu, compiled=True)
        if importlib.util.find_spec("liger_kernel"):
            peers["liger"] = torch_peers.with_liger
        compare.time_gpu_peers(skips, peers)
    lines = [
        f"# Fusions on {torch.cuda.get_device_name()}, PyTorch {torch.__version__}",
        "",
        "A ratio below 1 means that normd is the faster. A plain call lacks the addend or lengths.",
        *table("A skip before layer or RMS norm, with the sum", skips, ["floor", *peers]),
        *table(
            "A time embedding before group norm",
            beside_plain(args.bin, groups, "+embedding"),
            ["plain"],
        ),
        *table("Lengths", beside_plain(args.bin, padded, "+lengths"), ["plain"]),
    ]
    args.out.mkdir(parents=True, exist_ok=True)
    (args.out / "fusions.md").write_text("\n".join(lines) + "\n")
    print("\n".join(lines))


if __name__ == "__main__":
    main()
