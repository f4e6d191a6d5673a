"""Magnetic resonance elastography with a physics-informed network.

A shear wave in tissue obeys the Helmholtz equation μ∇²u + ρω²u = 0, where the complex modulus μ is
what a scan estimates. With k = ω√(ρ/μ), the plane wave u = exp(−ikx) solves it, and is the ground truth.

    forward   u along 0.1 m, from its two end values
    inverse   μ, from 64 samples of u with 2% noise
    plane     u on a square, from its edge, for a wave that crosses it at 30°

    python examples/elastography.py                  # the two 1-D cases
    python examples/elastography.py plane --plot wave.png
"""

import argparse
import cmath
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

import torch
from matplotlib.figure import Figure
from rich.progress import track
from torch import Tensor, nn

import fusewright as fw

LENGTH, OMEGA, DENSITY, MODULUS = 0.1, 2 * math.pi * 60, 1000.0, 3000 + 600j  # m, rad/s, kg/m³, Pa
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@dataclass
class Solution:
    summary: str
    predicted: Tensor  # u on a line or on a square grid
    exact: Tensor
    samples: tuple[Tensor, Tensor] | None = None


def wave(x: Tensor, direction: tuple[float, ...] = (1.0,)) -> Tensor:
    """The exact solution at `x[points, dimensions]`, which is in units of LENGTH."""
    k = OMEGA * cmath.sqrt(DENSITY / MODULUS)
    return torch.exp(-1j * k * LENGTH * (x @ x.new_tensor(direction)))


def network(dimensions: int, sigma: float) -> fw.nn.FourierMLP:
    """Its two outputs are the real and imaginary parts of u."""
    torch.manual_seed(0)
    return fw.nn.FourierMLP(dimensions, 2, frequencies=32, sigma=sigma, width=64, depth=3).to(DEVICE)


def helmholtz(model: fw.nn.FourierMLP, x: Tensor, modulus: complex | Tensor) -> tuple[Tensor, Tensor]:
    """u at `x`, and the equation's residual there over ρω², which makes it about as large as u."""
    derivatives = model.derivatives(x)
    u, laplacian = torch.view_as_complex(derivatives.u), torch.view_as_complex(derivatives.laplacian)
    return u, u + modulus / (DENSITY * (OMEGA * LENGTH) ** 2) * laplacian


def mean_square(z: Tensor) -> Tensor:
    return torch.view_as_real(z).square().mean()


def fit(name: str, loss: Callable[[], Tensor], parameters: Iterable[Tensor], steps: int) -> None:
    optimizer = torch.optim.Adam(parameters, lr=3e-3, betas=(0.9, 0.99), fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for _ in track(range(steps), description=name, transient=True):
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()
        schedule.step()


def line(points: int) -> Tensor:
    return torch.linspace(0, 1, points, device=DEVICE)[:, None]


def square(side: int) -> Tensor:
    return torch.cartesian_prod(*[line(side)[:, 0]] * 2)


@torch.no_grad()
def evaluate(model: nn.Module, x: Tensor, exact: Tensor) -> Solution:
    predicted = torch.view_as_complex(model(x)).view(exact.shape)
    return Solution(
        f"relative L2 error {(predicted - exact).norm() / exact.norm():.2e}", predicted.cpu(), exact.cpu()
    )


def forward(steps: int) -> Solution:
    model, x = network(1, sigma=2.0), line(128)
    ends = wave(x)[::127]

    def loss() -> Tensor:
        u, residual = helmholtz(model, x, MODULUS)
        return 10 * mean_square(residual) + mean_square(u[::127] - ends)

    fit("forward", loss, model.parameters(), steps)
    return evaluate(model, line(1000), wave(line(1000)))


def inverse(steps: int) -> Solution:
    model, x = network(1, sigma=2.0), line(127)
    clean = wave(x[::2])
    measured = clean + 0.02 * clean.abs().square().mean().sqrt() * torch.randn(64, dtype=clean.dtype).to(
        DEVICE
    )
    kilopascals = nn.Parameter(torch.tensor([2.0, 0.0], device=DEVICE))  # the initial guess

    def loss() -> Tensor:
        u, residual = helmholtz(model, x, 1000 * torch.view_as_complex(kilopascals))
        return 0.1 * mean_square(residual) + mean_square(u[::2] - measured)

    fit("inverse", loss, [*model.parameters(), kilopascals], steps)
    solution, modulus = evaluate(model, line(1000), wave(line(1000))), 1000 * complex(*kilopascals.tolist())
    solution.summary = (
        f"μ = {modulus.real:.0f} + {modulus.imag:.0f}i Pa, off by {abs(modulus / MODULUS - 1):.2%}"
    )
    solution.samples = x[::2, 0].cpu(), measured.cpu()
    return solution


def plane(steps: int) -> Solution:
    model, x, direction = network(2, sigma=1.5), square(40), (math.cos(math.pi / 6), math.sin(math.pi / 6))
    edge = ((x == 0) | (x == 1)).any(1).nonzero()[:, 0]
    known = wave(x[edge], direction)

    def loss() -> Tensor:
        u, residual = helmholtz(model, x, MODULUS)
        return 10 * mean_square(residual) + mean_square(u[edge] - known)

    fit("plane", loss, model.parameters(), steps)
    return evaluate(model, square(100), wave(square(100), direction).view(100, 100))


def plot(solutions: dict[str, Solution], path: Path) -> None:
    figure, millimetres = Figure(figsize=(5 * len(solutions), 4), layout="constrained"), 1000 * LENGTH
    for axes, (name, s) in zip(
        figure.subplots(1, len(solutions), squeeze=False)[0], solutions.items(), strict=True
    ):
        axes.set(title=f"{name}: {s.summary}", xlabel="mm")
        if s.predicted.ndim == 2:
            image = axes.imshow(s.predicted.real.T, origin="lower", extent=(0, millimetres) * 2, cmap="RdBu")
            figure.colorbar(image, label="Re u")
            continue
        x = torch.linspace(0, millimetres, len(s.predicted))
        axes.plot(x, s.predicted.real, label="Re u")
        axes.plot(x, s.predicted.imag, label="Im u")
        axes.plot(x, torch.view_as_real(s.exact), "k:", linewidth=1, label=["exact", "_"])
        if s.samples:
            positions, measured = s.samples
            axes.plot(
                positions * millimetres,
                torch.view_as_real(measured),
                "k.",
                markersize=3,
                label=["samples", "_"],
            )
        axes.legend()
    figure.savefig(path, dpi=120)


def main() -> None:
    cases = {"forward": forward, "inverse": inverse, "plane": plane}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(cases))
    parser.add_argument("--steps", type=int, default=4000)
    parser.add_argument("--plot", type=Path, default=Path("elastography.png"))
    args = parser.parse_args()
    if unknown := set(args.cases) - set(cases):
        parser.error(f"no case is named {unknown.pop()!r}; choose from {', '.join(cases)}")
    if not args.plot.parent.is_dir():
        parser.error(f"there is no folder {args.plot.parent} to put the plot in")

    solutions = {}
    for name in args.cases or ["forward", "inverse"]:
        solutions[name] = cases[name](max(args.steps, 1))
        print(f"{name}: {solutions[name].summary}")
    plot(solutions, args.plot)
    print(f"plotted in {args.plot}")


if __name__ == "__main__":
    main()
