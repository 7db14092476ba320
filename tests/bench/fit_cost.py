"""Fits the planner's cost model to the output of kernel_bench --sweep."""

import argparse
import csv
from pathlib import Path
from typing import NamedTuple

import torch

WALKS = ("runs", "interleaved", "rows")
PASSES = ("forward", "backward", "inference")
HEADER = Path(__file__).parents[2] / "kernels/cuda/plan/cost_weights.h"
TEMPLATE = """\
// Written by tests/bench/fit_cost.py from a sweep of random shapes on an H100.

#ifndef KERNELS_CUDA_PLAN_COST_WEIGHTS_H_
#define KERNELS_CUDA_PLAN_COST_WEIGHTS_H_

#include "kernels/cuda/plan/cost.h"

namespace normd::internal {

// By walk and pass, in the order of TermsOf.
inline constexpr CostTerms kCostWeights[3][3] = %s;

}  // namespace normd::internal

#endif  // KERNELS_CUDA_PLAN_COST_WEIGHTS_H_
"""


class Sweep(NamedTuple):
    """Indexed by problem and tiling. Padding has infinite times."""

    terms: torch.Tensor
    kernels: torch.Tensor
    times: torch.Tensor

    def costs(self, weights: torch.Tensor) -> torch.Tensor:
        return (self.terms @ weights.flatten(0, 1).T).gather(2, self.kernels[..., None])[..., 0]


def load(paths: list[Path]) -> Sweep:
    problems: dict[tuple[Path, str, str], list[dict[str, str]]] = {}
    for path in paths:
        with path.open() as file:
            for row in csv.DictReader(file):
                problems.setdefault((path, row["name"], row["pass"]), []).append(row)
    terms, kernels, times = [], [], []
    for (_, _, name), rows in problems.items():
        terms.append(torch.tensor([[float(term) for term in row["terms"].split()] for row in rows]))
        walks = torch.tensor([WALKS.index(row["plan"].split()[1]) for row in rows])
        kernels.append(walks * len(PASSES) + PASSES.index(name.replace("int8", "forward")))
        times.append(torch.tensor([float(row["normd_us"]) for row in rows]))
    pad = torch.nn.utils.rnn.pad_sequence
    return Sweep(pad(terms, True), pad(kernels, True), pad(times, True, torch.inf))


def fit(sweep: Sweep) -> torch.Tensor:
    """Minimizes the expected loss of a choice that grows sharper as the fit goes on."""
    real = sweep.times.isfinite()
    regret = (sweep.times / sweep.times.amin(1, keepdim=True)).log().where(real, 0)
    near = real & (regret < 0.7)
    count = sweep.terms.shape[2]
    shared = torch.full((count,), -2.0, requires_grad=True)
    own = torch.zeros(len(WALKS), len(PASSES), count, requires_grad=True)
    optimizer = torch.optim.Adam([shared, own], lr=0.04)
    steps = 1500
    for step in range(steps):
        cost = (sweep.costs((shared + own).exp()) + 1).log()
        choice = (-cost * (15 + 135 * step / steps)).where(real, -torch.inf).softmax(1)
        # Staying close to the measured times, and to the other kernels, keeps it general.
        error = (cost[near] - sweep.times[near].log()).square().mean()
        loss = (choice * regret).sum(1).mean() + 0.1 * error + 4e-6 * own.square().sum()
        optimizer.zero_grad()
        torch.autograd.backward(loss)
        optimizer.step()
    return (shared + own).detach().exp()


def report(label: str, weights: torch.Tensor, sweep: Sweep) -> None:
    chosen = sweep.costs(weights).where(sweep.times.isfinite(), torch.inf).argmin(1, keepdim=True)
    ratio = sweep.times.gather(1, chosen)[:, 0] / sweep.times.amin(1)
    mean = ratio.log().mean().exp()
    print(f"{label}: the choice takes {mean:.3f}x the best, at worst {ratio.max():.2f}x")


def braces(values: torch.Tensor) -> str:
    if values.dim() == 0:
        return f"{values:.3f}"
    return "{" + ", ".join(braces(value) for value in values) + "}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sweeps", type=Path, nargs="+")
    parser.add_argument("--check", type=Path, nargs="*", default=[], help="left out of the fit")
    args = parser.parse_args()
    sweep = load(args.sweeps)
    weights = fit(sweep)
    report("fitted", weights, sweep)
    for path in args.check:
        report(path.name, weights, load([path]))
    HEADER.write_text(TEMPLATE % braces(weights))


if __name__ == "__main__":
    main()
