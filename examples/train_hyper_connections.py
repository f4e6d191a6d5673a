"""Train one small 48-layer model three ways: plain residuals, unfused mHC, and fused mHC.

All start from the same weights and see the same batches, so the last two loss curves should agree. The
task is to repeat a random sequence backwards. Without a GPU both mHC runs take the PyTorch path.

    python examples/train_hyper_connections.py --steps 100
"""

import argparse
import statistics
import time

import torch
import torch.nn.functional as F
from rich.progress import track
from torch import Tensor, nn

import fusewright as fw

WIDTH, HEADS, STREAMS, LENGTH, SYMBOLS = 64, 4, 4, 16, 32


class Attention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm = nn.RMSNorm(WIDTH)
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH)
        self.out = nn.Linear(WIDTH, WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        return self.out(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))


def feed_forward() -> nn.Module:
    return nn.Sequential(
        nn.RMSNorm(WIDTH), nn.Linear(WIDTH, 2 * WIDTH), nn.GELU(), nn.Linear(2 * WIDTH, WIDTH)
    )


class Model(nn.Module):
    def __init__(self, layers: int, *, hyper: bool) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.embedding = nn.Embedding(SYMBOLS, WIDTH)
        self.positions = nn.Parameter(torch.randn(LENGTH, WIDTH))
        self.head = nn.Sequential(nn.RMSNorm(WIDTH), nn.Linear(WIDTH, SYMBOLS))
        blocks = [make() for _ in range(layers) for make in (Attention, feed_forward)]
        if hyper:
            blocks = [fw.nn.HyperConnection(branch, WIDTH, STREAMS) for branch in blocks]
        self.hyper, self.blocks = hyper, nn.Sequential(*blocks)

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.embedding(tokens) + self.positions
        if self.hyper:
            return self.head(fw.reduce_streams(self.blocks(fw.expand_streams(x, STREAMS))))
        for branch in self.blocks:
            x = x + branch(x)
        return self.head(x)


def train(name: str, model: nn.Module, batches: Tensor) -> tuple[list[float], float]:
    """The loss of each step, and the median seconds of one."""
    optimizer, losses, times = torch.optim.AdamW(model.parameters(), lr=3e-4, fused=True), [], []
    for tokens in track(batches, description=name, transient=True):
        start = time.perf_counter()
        loss = F.cross_entropy(model(tokens).flatten(0, 1), tokens.flip(1).flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
        times.append(time.perf_counter() - start)
    return losses, statistics.median(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--layers", type=int, default=48)
    parser.add_argument("--batch", type=int, default=16)
    arguments, device = parser.parse_args(), "cuda" if torch.cuda.is_available() else "cpu"
    steps, layers = max(arguments.steps, 1), max(arguments.layers, 1)
    torch.manual_seed(1)
    batches = torch.randint(SYMBOLS, (steps, max(arguments.batch, 1), LENGTH), device=device)

    runs = {"residual": train("residual", Model(layers, hyper=False).to(device), batches)}
    with fw.backend("reference"):
        runs["unfused mHC"] = train("unfused mHC", Model(layers, hyper=True).to(device), batches)
    runs["fused mHC"] = train("fused mHC", Model(layers, hyper=True).to(device), batches)

    print(f"{'step':>10}" + "".join(f"{name:>14}" for name in runs))
    for step in sorted({*range(0, steps, max(steps // 10, 1)), steps - 1}):
        print(f"{step + 1:>10}" + "".join(f"{losses[step]:>14.4f}" for losses, _ in runs.values()))
    print(f"{'ms a step':>10}" + "".join(f"{seconds * 1e3:>14.1f}" for _, seconds in runs.values()))
    gap = max(abs(a - b) for a, b in zip(runs["unfused mHC"][0], runs["fused mHC"][0], strict=True))
    print(f"largest difference between the mHC runs: {gap:.2e}")


if __name__ == "__main__":
    main()
