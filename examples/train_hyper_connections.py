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

HIDDEN_SIZE, NUM_HEADS, NUM_STREAMS, SEQ_LEN, VOCAB_SIZE = 64, 4, 4, 16, 32


class Attention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm = nn.RMSNorm(HIDDEN_SIZE)
        self.qkv = nn.Linear(HIDDEN_SIZE, 3 * HIDDEN_SIZE)
        self.out = nn.Linear(HIDDEN_SIZE, HIDDEN_SIZE)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, NUM_HEADS, -1)).permute(2, 0, 3, 1, 4)
        return self.out(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))


def feed_forward() -> nn.Module:
    return nn.Sequential(
        nn.RMSNorm(HIDDEN_SIZE),
        nn.Linear(HIDDEN_SIZE, 2 * HIDDEN_SIZE),
        nn.GELU(),
        nn.Linear(2 * HIDDEN_SIZE, HIDDEN_SIZE),
    )


class Model(nn.Module):
    def __init__(self, layers: int, *, hyper: bool) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.embedding = nn.Embedding(VOCAB_SIZE, HIDDEN_SIZE)
        self.positions = nn.Parameter(torch.randn(SEQ_LEN, HIDDEN_SIZE))
        self.head = nn.Sequential(nn.RMSNorm(HIDDEN_SIZE), nn.Linear(HIDDEN_SIZE, VOCAB_SIZE))
        blocks = [make() for _ in range(layers) for make in (Attention, feed_forward)]
        if hyper:
            blocks = [fw.nn.HyperConnection(branch, HIDDEN_SIZE, NUM_STREAMS) for branch in blocks]
        self.hyper, self.blocks = hyper, nn.Sequential(*blocks)

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.embedding(tokens) + self.positions
        if self.hyper:
            return self.head(fw.reduce_streams(self.blocks(fw.expand_streams(x, NUM_STREAMS))))
        for branch in self.blocks:
            x = x + branch(x)
        return self.head(x)


def train(name: str, model: nn.Module, batches: Tensor) -> tuple[list[float], float]:
    """The loss of each step, and the median step time in seconds."""
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4, fused=True, capturable=batches.is_cuda)

    @fw.capture
    def step(tokens: Tensor) -> Tensor:
        loss = F.cross_entropy(model(tokens).flatten(0, 1), tokens.flip(1).flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss.detach()

    losses, times = [], []
    for tokens in track(batches, description=name, transient=True):
        start = time.perf_counter()
        losses.append(step(tokens).item())
        times.append(time.perf_counter() - start)
    return losses, statistics.median(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--layers", type=int, default=48)
    parser.add_argument("--batch", type=int, default=16)
    args, device = parser.parse_args(), "cuda" if torch.cuda.is_available() else "cpu"
    steps, layers = max(args.steps, 1), max(args.layers, 1)
    torch.manual_seed(1)
    batches = torch.randint(VOCAB_SIZE, (steps, max(args.batch, 1), SEQ_LEN), device=device)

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
