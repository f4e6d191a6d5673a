"""Train one small transformer twice, with PyTorch's feed-forward layers and with `FusedFFN`.

Both runs start from the same weights and see the same batches, so their loss curves should agree. The
task is to repeat a random sequence backwards.

    python examples/train_ffn.py --steps 300
"""

import argparse
import copy
import time

import torch
import torch.nn.functional as F
from rich.progress import track
from torch import Tensor, nn

import fusewright as fw

HIDDEN_SIZE, NUM_HEADS, NUM_LAYERS, SEQ_LEN, VOCAB_SIZE, BATCH_SIZE = 128, 4, 2, 16, 32, 32


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attention = nn.MultiheadAttention(HIDDEN_SIZE, NUM_HEADS, batch_first=True)
        self.ffn: nn.Module = nn.Sequential(
            nn.Linear(HIDDEN_SIZE, 4 * HIDDEN_SIZE), nn.GELU(), nn.Linear(4 * HIDDEN_SIZE, HIDDEN_SIZE)
        )
        self.norm1, self.norm2 = nn.LayerNorm(HIDDEN_SIZE), nn.LayerNorm(HIDDEN_SIZE)

    def forward(self, x: Tensor) -> Tensor:
        normed = self.norm1(x)
        x = x + self.attention(normed, normed, normed, need_weights=False)[0]
        return x + self.ffn(self.norm2(x))


class Transformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCAB_SIZE, HIDDEN_SIZE)
        self.positions = nn.Parameter(torch.randn(SEQ_LEN, HIDDEN_SIZE))
        self.blocks = nn.Sequential(*[Block() for _ in range(NUM_LAYERS)])
        self.head = nn.Linear(HIDDEN_SIZE, VOCAB_SIZE)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.blocks(self.embedding(tokens) + self.positions))


def train(name: str, model: nn.Module, batches: Tensor) -> Tensor:
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-4, fused=True, capturable=batches.is_cuda)

    @fw.capture
    def step(tokens: Tensor) -> Tensor:
        loss = F.cross_entropy(model(tokens).flatten(0, 1), tokens.flip(1).flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss.detach()

    start = time.perf_counter()
    losses = [step(tokens) for tokens in track(batches, description=name, transient=True)]
    curve = torch.stack(losses).cpu()
    print(f"{name}: {time.perf_counter() - start:.1f} s, start-up included")
    return curve


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=200)
    steps, device = max(parser.parse_args().steps, 1), "cuda" if torch.cuda.is_available() else "cpu"

    torch.manual_seed(0)
    plain = Transformer().to(device)
    fused = copy.deepcopy(plain)
    for block in fused.blocks:
        block.ffn = fw.nn.FusedFFN.from_sequential(block.ffn)
    batches = torch.randint(VOCAB_SIZE, (steps, BATCH_SIZE, SEQ_LEN), device=device)

    baseline, ours = train("PyTorch", plain, batches), train("FusedFFN", fused, batches)
    print(f"{'step':>6}{'PyTorch':>10}{'FusedFFN':>10}")
    for step in sorted({*range(0, steps, max(steps // 10, 1)), steps - 1}):
        print(f"{step + 1:>6}{baseline[step]:>10.4f}{ours[step]:>10.4f}")
    print(f"largest difference: {(baseline - ours).abs().max():.2e}")


if __name__ == "__main__":
    main()
