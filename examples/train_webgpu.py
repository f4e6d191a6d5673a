"""Train a small decoder on the WebGPU engine alone, beside the same model in PyTorch.

The engine has no autograd. Each layer returns its output and its backward function, and
a whole step (two micro-batches, clipping, AdamW) is recorded once as a plan.

    python examples/train_webgpu.py --steps 200
"""

import argparse
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.nn.functional as F

import fusewright as fw
from fusewright.webgpu import ComputeEngine, Tensor

MICRO_BATCHES, LEARNING_RATE, MAX_NORM = 2, 1e-2, 1.0
Backward = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Config:
    hidden_size: int = 64
    num_heads: int = 4
    num_layers: int = 2
    seqlen: int = 64
    batch_size: int = 4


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


class Decoder:
    def __init__(self, engine: ComputeEngine, config: Config) -> None:
        self.engine, self.config = engine, config
        self.cos_sin = [engine.tensor(table) for table in cos_sin(config)]
        self.weights = {name: engine.tensor(weight) for name, weight in initial_weights(config).items()}
        self.grads, self.exp_avgs, self.exp_avg_sqs = (
            {name: engine.zeros(weight.shape) for name, weight in self.weights.items()} for _ in range(3)
        )
        self.steps = engine.zeros(())

    def layer(self, op: str, name: str, x: Tensor, **options: bool) -> tuple[Tensor, Backward]:
        """Run an op on an input and a weight. Its backward accumulates the weight's gradient."""

        def back(grad: Tensor) -> Tensor:
            grad_x, grad_weight = getattr(self.engine, f"{op}_backward")(
                grad, x, self.weights[name], **options
            )
            self.engine.grad_accumulate(self.grads[name], grad_weight)
            return grad_x

        return getattr(self.engine, op)(x, self.weights[name], **options), back

    def linear(self, name: str, x: Tensor) -> tuple[Tensor, Backward]:
        return self.layer("matmul", name, x, transpose_b=True)

    def attention(self, i: int, x: Tensor) -> tuple[Tensor, Backward]:
        engine = self.engine

        def split_heads(y: Tensor) -> Tensor:
            return y.reshape(*x.shape[:2], self.config.num_heads, -1).permute(0, 2, 1, 3)

        def merge_heads(y: Tensor) -> Tensor:
            return y.permute(0, 2, 1, 3).reshape(x.shape)

        normed, back_norm = self.layer("rms_norm", f"{i}.attention_norm", x)
        projected, backs = zip(*[self.linear(f"{i}.{name}", normed) for name in "qkv"], strict=True)
        q, k, v = map(split_heads, projected)
        rotated = engine.rope(q, k, *self.cos_sin)
        attended, record = engine.attention(*rotated, v, causal=True, with_record=True)
        out, back_out = self.linear(f"{i}.out", merge_heads(attended))

        def back(grad: Tensor) -> Tensor:
            saved = {"causal": True, "out": attended, "record": record}
            *pair, grad_v = engine.attention_backward(split_heads(back_out(grad)), *rotated, v, **saved)
            grads = (*engine.rope_backward(pair, q, k, *self.cos_sin), grad_v)
            a, b, c = (
                project_back(merge_heads(part)) for project_back, part in zip(backs, grads, strict=True)
            )
            return engine.add(grad, back_norm(engine.add(engine.add(a, b), c)))

        return engine.add(x, out), back

    def mlp(self, i: int, x: Tensor) -> tuple[Tensor, Backward]:
        normed, back_norm = self.layer("rms_norm", f"{i}.mlp_norm", x)
        (gate, back_gate), (up, back_up) = (self.linear(f"{i}.{name}", normed) for name in ("gate", "up"))
        out, back_down = self.linear(f"{i}.down", self.engine.swiglu(gate, up))

        def back(grad: Tensor) -> Tensor:
            grad_gate, grad_up = self.engine.swiglu_backward(back_down(grad), gate, up)
            return self.engine.add(grad, back_norm(self.engine.add(back_gate(grad_gate), back_up(grad_up))))

        return self.engine.add(x, out), back

    def accumulate(self, ids: Tensor, labels: Tensor) -> Tensor:
        """Add one micro-batch's gradients, and return its loss."""
        engine, tape = self.engine, []
        x = engine.embedding(ids, self.weights["embedding"])
        for i in range(self.config.num_layers):
            for block in (self.attention, self.mlp):
                x, back = block(i, x)
                tape.append(back)
        x, back_norm = self.layer("rms_norm", "norm", x)
        logits, back_head = self.linear("head", x)
        grad = engine.cross_entropy_backward(1 / MICRO_BATCHES, logits, labels)
        for back in reversed([*tape, back_norm, back_head]):
            grad = back(grad)
        engine.grad_accumulate(
            self.grads["embedding"], engine.embedding_backward(grad, ids, self.weights["embedding"])
        )
        return engine.cross_entropy(logits, labels)

    def update(self) -> None:
        self.engine.add(self.steps, 1, out=self.steps)
        self.engine.clip_grad_norm(self.grads.values(), MAX_NORM)
        for name, weight in self.weights.items():
            grad, exp_avg, exp_avg_sq = self.grads[name], self.exp_avgs[name], self.exp_avg_sqs[name]
            self.engine.adamw_update(weight, grad, exp_avg, exp_avg_sq, self.steps, LEARNING_RATE)
        self.engine.grad_scale(self.grads.values(), 0)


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
    model = Decoder(engine, config)
    inputs = [
        [engine.zeros((config.batch_size, config.seqlen), "int32") for _ in range(2)]
        for _ in range(MICRO_BATCHES)
    ]
    with engine.record() as step:
        losses = [model.accumulate(ids, labels) for ids, labels in inputs]
        model.update()

    weights = {name: weight.requires_grad_() for name, weight in initial_weights(config).items()}
    optimizer = torch.optim.AdamW(weights.values(), LEARNING_RATE)
    generator = torch.Generator().manual_seed(1)
    windows = torch.tensor(list(Path(__file__).read_bytes())).unfold(0, config.seqlen + 1, 1)
    for _ in range(steps):
        text = windows[torch.randint(len(windows), (MICRO_BATCHES * config.batch_size,), generator=generator)]
        for (ids, labels), part in zip(inputs, text.split(config.batch_size), strict=True):
            engine.write(ids, part[:, :-1])
            engine.write(labels, part[:, 1:])
        step()

        optimizer.zero_grad()
        (loss := pytorch_loss(weights, config, text)).backward()
        torch.nn.utils.clip_grad_norm_(weights.values(), MAX_NORM)
        optimizer.step()
        yield sum(micro_loss.item() for micro_loss in losses) / MICRO_BATCHES, loss.item()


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
