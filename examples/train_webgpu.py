"""Train a small decoder on the WebGPU engine alone, beside the same model in PyTorch.

A whole step (forward on a tape, backward, clipping, AdamW) is recorded once as a plan.

    python examples/train_webgpu.py --steps 200
"""

import argparse
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.nn.functional as F

import fusewright as fw
from fusewright.webgpu import ComputeEngine, Plan, Tensor

LEARNING_RATE, MAX_NORM = 1e-2, 1.0


@dataclass(frozen=True)
class Config:
    hidden_size: int = 64
    num_heads: int = 4
    num_layers: int = 2
    seqlen: int = 64
    batch_size: int = 8


def initial_weights(config: Config) -> dict[str, torch.Tensor]:
    hidden_size, generator = config.hidden_size, torch.Generator().manual_seed(0)
    shapes = {"embedding": (256, hidden_size), "head": (256, hidden_size)}
    weights = {"norm": torch.ones(hidden_size)}
    for i in range(config.num_layers):
        shapes |= {f"{i}.{name}": (hidden_size, hidden_size) for name in ("q", "k", "v", "out")}
        shapes |= {
            f"{i}.gate": (2 * hidden_size, hidden_size),
            f"{i}.up": (2 * hidden_size, hidden_size),
            f"{i}.down": (hidden_size, 2 * hidden_size),
        }
        weights |= {f"{i}.attention_norm": torch.ones(hidden_size), f"{i}.mlp_norm": torch.ones(hidden_size)}
    return weights | {
        name: torch.randn(shape, generator=generator) / shape[1] ** 0.5 for name, shape in shapes.items()
    }


def cos_sin(config: Config) -> list[torch.Tensor]:
    frequencies = 10_000 ** -torch.arange(0, 1, 2 * config.num_heads / config.hidden_size)
    angles = torch.arange(config.seqlen)[None, :, None] * frequencies.repeat(2)
    return [angles.cos(), angles.sin()]


def webgpu_loss(
    engine: ComputeEngine, w: dict[str, Tensor], config: Config, ids: Tensor, labels: Tensor
) -> Tensor:
    tables = [engine.tensor(table) for table in cos_sin(config)]
    x = engine.embedding(ids, w["embedding"])
    for i in range(config.num_layers):
        normed = engine.rms_norm(x, w[f"{i}.attention_norm"])
        q, k, v = (
            y.reshape(*ids.shape, config.num_heads, -1).permute(0, 2, 1, 3)
            for y in engine.qkv_projection(normed, w[f"{i}.q"], w[f"{i}.k"], w[f"{i}.v"])
        )
        attended = engine.attention(*engine.rope(q, k, *tables), v, causal=True).permute(0, 2, 1, 3)
        x = engine.add(x, engine.matmul(attended.reshape(x.shape), w[f"{i}.out"], transpose_b=True))
        hidden = engine.gate_up_swiglu(engine.rms_norm(x, w[f"{i}.mlp_norm"]), w[f"{i}.gate"], w[f"{i}.up"])
        x = engine.add(x, engine.matmul(hidden, w[f"{i}.down"], transpose_b=True))
    logits = engine.matmul(engine.rms_norm(x, w["norm"]), w["head"], transpose_b=True)
    return engine.cross_entropy(logits, labels)


def record_step(engine: ComputeEngine, config: Config, ids: Tensor, labels: Tensor) -> tuple[Plan, Tensor]:
    """A plan that trains on whatever `ids` and `labels` hold, and the tensor that gets its loss."""
    weights = {name: engine.tensor(weight) for name, weight in initial_weights(config).items()}
    moments = {name: (engine.zeros(w.shape), engine.zeros(w.shape)) for name, w in weights.items()}
    count = engine.zeros(())
    with engine.record() as step:
        with engine.tape(weights) as tape:
            loss = webgpu_loss(engine, weights, config, ids, labels)
        grads = tape.backward(loss)
        engine.clip_grad_norm(grads.values(), MAX_NORM)
        engine.add(count, 1, out=count)
        for name, weight in weights.items():
            engine.adamw_update(weight, grads[name], *moments[name], count, LEARNING_RATE)
    return step, loss


def pytorch_loss(w: dict[str, torch.Tensor], config: Config, text: torch.Tensor) -> torch.Tensor:
    x = F.embedding(text[:, :-1], w["embedding"])
    for i in range(config.num_layers):
        normed = fw.rms_norm(x, w[f"{i}.attention_norm"])
        q, k, v = (
            F.linear(normed, w[f"{i}.{n}"]).unflatten(2, (config.num_heads, -1)).transpose(1, 2)
            for n in "qkv"
        )
        attended = F.scaled_dot_product_attention(*fw.rope(q, k, *cos_sin(config)), v, is_causal=True)
        x = x + F.linear(attended.transpose(1, 2).flatten(2), w[f"{i}.out"])
        normed = fw.rms_norm(x, w[f"{i}.mlp_norm"])
        x = x + F.linear(
            F.silu(F.linear(normed, w[f"{i}.gate"])) * F.linear(normed, w[f"{i}.up"]), w[f"{i}.down"]
        )
    return F.cross_entropy(
        F.linear(fw.rms_norm(x, w["norm"]), w["head"]).flatten(0, 1), text[:, 1:].flatten()
    )


def train(engine: ComputeEngine, config: Config, steps: int) -> Iterator[tuple[float, float]]:
    """Each step's loss on the engine and in PyTorch. The training text is this file."""
    ids, labels = (engine.zeros((config.batch_size, config.seqlen), "int32") for _ in range(2))
    step, our_loss = record_step(engine, config, ids, labels)

    weights = {name: weight.requires_grad_() for name, weight in initial_weights(config).items()}
    optimizer = torch.optim.AdamW(weights.values(), LEARNING_RATE)
    generator = torch.Generator().manual_seed(1)
    windows = torch.tensor(list(Path(__file__).read_bytes())).unfold(0, config.seqlen + 1, 1)
    for _ in range(steps):
        text = windows[torch.randint(len(windows), (config.batch_size,), generator=generator)]
        engine.write(ids, text[:, :-1])
        engine.write(labels, text[:, 1:])
        step()

        optimizer.zero_grad()
        (loss := pytorch_loss(weights, config, text)).backward()
        torch.nn.utils.clip_grad_norm_(weights.values(), MAX_NORM)
        optimizer.step()
        yield our_loss.item(), loss.item()


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--steps", type=int, default=100)
    steps = parser.parse_args().steps
    print(f"On {(engine := ComputeEngine()).adapter}\nstep   WebGPU  PyTorch")
    for step, (ours, theirs) in enumerate(train(engine, Config(), steps), 1):
        if step in (1, steps) or step % 10 == 0:
            print(f"{step:4} {ours:8.4f} {theirs:8.4f}")


if __name__ == "__main__":
    main()
