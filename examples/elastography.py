"""Magnetic resonance elastography with a physics-informed network.

A shear wave in tissue obeys ∇·(μ∇u) + ρω²u = 0, where the complex modulus μ is what a scan estimates. In
uniform tissue the plane wave u = exp(−ikx) with k = ω√(ρ/μ) solves it, and is the ground truth.

    forward     u along 0.1 m, from its two end values
    inverse     μ, from 64 samples of u with 2% noise
    plane       u on a square, from its edge, for a wave that crosses it at 30°
    inclusion   the map of μ on a square with a stiff lump, from a finite-difference wave with 2% noise

    python examples/elastography.py                  # the two 1-D cases
    python examples/elastography.py inclusion --plot stiffness.png
"""

import argparse
import cmath
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

import torch
from matplotlib.colors import Normalize
from matplotlib.figure import Figure
from rich.progress import track
from torch import Tensor, nn

import fusewright as fw

LENGTH, OMEGA, DENSITY, MODULUS = 0.1, 2 * math.pi * 60, 1000.0, 3000 + 600j  # m, rad/s, kg/m³, Pa
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
OBLIQUE = (math.cos(math.pi / 6), math.sin(math.pi / 6))
LUMP_CENTRE, LUMP_RADIUS, LUMP_EDGE = (0.55, 0.45), 0.16, 0.015  # in units of LENGTH


@dataclass
class Solution:
    summary: str
    predicted: Tensor  # u on a line or on a square grid, or μ in kPa
    exact: Tensor
    samples: tuple[Tensor, Tensor] | None = None
    label: str = "Re u"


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


def with_noise(clean: Tensor) -> Tensor:
    noise = torch.randn(clean.shape, dtype=clean.dtype).to(DEVICE)
    return clean + 0.02 * clean.abs().square().mean().sqrt() * noise


def fit(name: str, loss: Callable[[], Tensor], parameters: Iterable[Tensor], steps: int) -> None:
    optimizer = torch.optim.Adam(parameters, 3e-3, betas=(0.9, 0.99), fused=True, capturable=DEVICE == "cuda")
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)

    @fw.capture
    def step() -> None:
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()

    for _ in track(range(steps), description=name, transient=True):
        step()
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
    measured = with_noise(wave(x[::2]))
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
    model, x = network(2, sigma=1.5), square(40)
    edge = ((x == 0) | (x == 1)).any(1).nonzero()[:, 0]
    known = wave(x[edge], OBLIQUE)

    def loss() -> Tensor:
        u, residual = helmholtz(model, x, MODULUS)
        return 10 * mean_square(residual) + mean_square(u[edge] - known)

    fit("plane", loss, model.parameters(), steps)
    return evaluate(model, square(100), wave(square(100), OBLIQUE).view(100, 100))


def lump(x: Tensor) -> Tensor:
    """1 inside the lump and 0 outside, with a soft edge."""
    return torch.sigmoid((LUMP_RADIUS - (x - x.new_tensor(LUMP_CENTRE)).norm(dim=-1)) / LUMP_EDGE)


def tissue(x: Tensor) -> Tensor:
    """The true μ. The lump is twice as stiff as its surroundings."""
    return MODULUS * (1 + lump(x))


def simulate(side: int) -> Tensor:
    """u[side, side] in `tissue`, by finite differences. The edge moves as for the oblique plane wave."""
    x = square(side).double().cpu().view(side, side, 2)
    u, mass = wave(x, OBLIQUE), DENSITY * (OMEGA * LENGTH / (side - 1)) ** 2
    between_rows, within_rows = tissue((x[1:] + x[:-1]) / 2)[:, 1:-1], tissue((x[:, 1:] + x[:, :-1]) / 2)
    # The system is block tridiagonal. Elimination writes each row as `matrix @ next row + offset`.
    rows = [(u.new_zeros(side - 2, side - 2), u[0, 1:-1])]
    for i in range(1, side - 1):
        (matrix, offset), before, after, within = (
            rows[-1],
            between_rows[i - 1],
            between_rows[i],
            within_rows[i],
        )
        block = (before + after + within[1:] + within[:-1] - mass).diag() - before[:, None] * matrix
        block -= within[1:-1].diag(1) + within[1:-1].diag(-1)
        source = before * offset
        source[[0, -1]] += within[[0, -1]] * u[i, [0, -1]]
        inverted = block.inverse()
        rows.append((inverted * after, inverted @ source))
    for i in range(side - 2, 0, -1):
        matrix, offset = rows[i]
        u[i, 1:-1] = matrix @ u[i + 1, 1:-1] + offset
    return u.to(DEVICE, torch.complex64)


def inclusion(steps: int) -> Solution:
    """One network fits the wave, and a second, which starts uniform, is the complex log(μ / 2 kPa)."""
    model, log_modulus, x = network(2, sigma=1.5), network(2, sigma=0.5), square(48)
    nn.init.zeros_(log_modulus.last_weight)
    measured = with_noise(simulate(189)[::4, ::4].flatten())  # at the points of x

    def loss() -> Tensor:
        field, stiffness = model.derivatives(x), log_modulus.derivatives(x)
        u, modulus = torch.view_as_complex(field.u), 2000 * torch.view_as_complex(stiffness.u).exp()
        du, d_log_modulus = torch.complex(*field.du.unbind(1)), torch.complex(*stiffness.du.unbind(1))
        divergence = modulus * (torch.view_as_complex(field.laplacian) + (d_log_modulus * du).sum(-1))
        residual = u + divergence / (DENSITY * (OMEGA * LENGTH) ** 2)
        return 0.1 * mean_square(residual) + mean_square(u - measured)

    fit("inclusion", loss, [*model.parameters(), *log_modulus.parameters()], steps)
    with torch.no_grad():
        x = square(100).view(100, 100, 2)
        found, exact = 2000 * torch.view_as_complex(log_modulus(x)).exp(), tissue(x)
    error = (found / exact - 1).abs()
    summary = f"mean error {error.mean():.1%}, and {error[lump(x) > 0.5].mean():.1%} in the lump"
    return Solution(summary, found.cpu() / 1000, exact.cpu() / 1000, label="Re μ, kPa")


def plot(solutions: dict[str, Solution], path: Path) -> None:
    figure, millimetres = Figure(figsize=(8, 3.5 * len(solutions)), layout="constrained"), 1000 * LENGTH
    panels = figure.subfigures(len(solutions), squeeze=False)[:, 0]
    for panel, (name, s) in zip(panels, solutions.items(), strict=True):
        panel.suptitle(f"{name}: {s.summary}")
        if s.predicted.ndim == 2:
            pair = panel.subplots(1, 2)
            scale = Normalize(s.exact.real.min().item(), s.exact.real.max().item())
            for axes, title, values in zip(pair, ("found", "true"), (s.predicted, s.exact), strict=True):
                image = axes.imshow(
                    values.real.T.numpy(), norm=scale, origin="lower", extent=(0, millimetres) * 2
                )
                axes.set(title=title, xlabel="mm")
            panel.colorbar(image, ax=pair, label=s.label)
            continue
        axes = panel.add_subplot(xlabel="mm")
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
    cases = {"forward": forward, "inverse": inverse, "plane": plane, "inclusion": inclusion}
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
