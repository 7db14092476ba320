"""Fits the planner's cost weights to the output of kernel_bench --sweep."""

import argparse
import csv
import lzma
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

import torch

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
HEADER = ROOT / "kernels/cuda/plan/cost_weights.h"
TEMPLATE = """\
// Written by bench/kernels/fit_cost.py from bench/kernels/h200_sweep.csv.xz.

#ifndef KERNELS_CUDA_PLAN_COST_WEIGHTS_H_
#define KERNELS_CUDA_PLAN_COST_WEIGHTS_H_

#include "kernels/cuda/plan/cost_terms.h"

namespace normd::internal {

// clang-format off
%s
// clang-format on

}  // namespace normd::internal

#endif  // KERNELS_CUDA_PLAN_COST_WEIGHTS_H_
"""
LEADING_COLUMNS = ["problem", "plan", "model", "us"]

# A term is dropped from a model if it adds less than this share to nearly every time.
NEGLIGIBLE = 0.004

Row = dict[str, str]


class Sweep(NamedTuple):
    """Indexed by problem and tiling. Padding has infinite times."""

    terms: torch.Tensor
    models: torch.Tensor
    times: torch.Tensor

    def costs(self, weights: torch.Tensor) -> torch.Tensor:
        return (self.terms @ weights.T).gather(2, self.models[..., None])[..., 0]


def read(program: Path, path: Path) -> list[list[Row]]:
    """The tilings of each problem, with the terms that the planner has for them."""
    with tempfile.TemporaryDirectory() as folder:
        plain, data = Path(folder) / path.name, path.read_bytes()
        plain.write_bytes(lzma.decompress(data) if path.suffix == ".xz" else data)
        text = subprocess.check_output([program, plain], text=True)
    problems: dict[str, list[Row]] = {}
    for row in csv.DictReader(text.splitlines()):
        problems.setdefault(row["problem"], []).append(row)
    return list(problems.values())


def arrange(problems: list[list[Row]], models: list[str], terms: list[str]) -> Sweep:
    pad = torch.nn.utils.rnn.pad_sequence
    values = [torch.tensor([[float(row[t]) for t in terms] for row in rows]) for rows in problems]
    kinds = [torch.tensor([models.index(row["model"]) for row in rows]) for rows in problems]
    times = [torch.tensor([float(row["us"]) for row in rows]) for rows in problems]
    return Sweep(pad(values, True), pad(kinds, True), pad(times, True, torch.inf))


def fit(sweep: Sweep, used: torch.Tensor) -> torch.Tensor:
    """Minimizes the expected loss of a choice that grows sharper as the fit goes on."""
    real = sweep.times.isfinite()
    regret = (sweep.times / sweep.times.amin(1, keepdim=True)).log().where(real, 0)
    near = real & (regret < 0.7)
    shared = torch.full(used.shape[1:], -2.0, requires_grad=True)
    own = torch.zeros(used.shape, requires_grad=True)
    # The first term is the time that memory takes, which is not ours to weigh.
    free = torch.arange(used.shape[1]) > 0
    optimizer = torch.optim.Adam([shared, own], lr=0.04)
    steps = 1500
    for step in range(steps):
        cost = (sweep.costs(((shared + own) * free).exp() * used) + 1e-3).log()
        choice = (-cost * (15 + 135 * step / steps)).where(real, -torch.inf).softmax(1)
        # Staying close to the measured times, and to the other models, keeps it general.
        error = (cost[near] - sweep.times[near].log()).square().mean()
        loss = (choice * regret).sum(1).mean() + 0.2 * error + 4e-6 * own.square().sum()
        optimizer.zero_grad()
        torch.autograd.backward(loss)
        optimizer.step()
    return ((shared + own) * free).detach().exp() * used


def terms_that_matter(sweep: Sweep, weights: torch.Tensor) -> torch.Tensor:
    shares = sweep.terms * weights[sweep.models] / sweep.times[..., None]
    real = sweep.times.isfinite()
    largest = [
        shares[real & (sweep.models == model)].quantile(0.99, 0) for model in range(len(weights))
    ]
    return torch.stack(largest) > NEGLIGIBLE


def report(label: str, weights: torch.Tensor, sweep: Sweep) -> None:
    chosen = sweep.costs(weights).where(sweep.times.isfinite(), torch.inf).argmin(1, keepdim=True)
    ratio = sweep.times.gather(1, chosen)[:, 0] / sweep.times.amin(1)
    mean = ratio.log().mean().exp()
    print(f"{label}: the choice takes {mean:.3f}x the best, at worst {ratio.max():.2f}x")


def definition(model: str, terms: list[str], weights: torch.Tensor) -> str:
    lines = [f"inline constexpr CostTerms k{model} = {{", "   "]
    for term, weight in zip(terms, weights.tolist(), strict=True):
        if weight == 0:
            continue
        field = f" .{term} = {weight:.3g},"
        if len(lines[-1] + field) > 100:
            lines.append("   ")
        lines[-1] += field
    return "\n".join([*lines, "};"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sweeps", type=Path, nargs="*", default=[HERE / "h200_sweep.csv.xz"])
    parser.add_argument(
        "--check",
        type=Path,
        nargs="*",
        default=[HERE / "h100_sweep.csv"],
        help="left out of the fit",
    )
    parser.add_argument("--cost-terms", type=Path, default=ROOT / "build/bin/cost_terms")
    args = parser.parse_args()
    problems = [rows for path in args.sweeps for rows in read(args.cost_terms, path)]
    models = sorted({row["model"] for rows in problems for row in rows})
    terms = [column for column in problems[0][0] if column not in LEADING_COLUMNS]
    sweep = arrange(problems, models, terms)
    weights = fit(sweep, torch.ones(len(models), len(terms), dtype=torch.bool))
    weights = fit(sweep, terms_that_matter(sweep, weights))
    report("fitted", weights, sweep)
    for path in args.check:
        report(path.name, weights, arrange(read(args.cost_terms, path), models, terms))
    for term, column in zip(terms, weights.T, strict=True):
        if not column.any():
            print(f"no model uses {term}")
    definitions = [
        definition(model, terms, row) for model, row in zip(models, weights, strict=True)
    ]
    HEADER.write_text(TEMPLATE % "\n\n".join(definitions))


if __name__ == "__main__":
    main()
