import torch
from torch import Tensor

from fusewright.ops.sample import sample
from fusewright.runtime.spec import Spec, Workload


def eager(logits: Tensor, *, temperature: float, top_k: int, top_p: float, min_p: float) -> Tensor:
    """The fast way in PyTorch: top-k first, then the exponential (Gumbel-max) trick, which needs no sync."""
    values, ids = logits.topk(min(top_k, logits.shape[-1]))
    p = (values.float() / temperature).softmax(-1)
    p = p * ((p.cumsum(-1) - p < top_p) & (p >= min_p * p[..., :1]))
    return ids.gather(-1, (p / torch.empty_like(p).exponential_()).argmax(-1, keepdim=True)).squeeze(-1)


SPEC = Spec(
    sample,
    dims=("rows", "vocab_size"),
    inputs=lambda random, rows, vocab_size: (random(rows, vocab_size, scale=2.0),),
    cases=((4, 1), (48, 100), (2, 40_001)),
    workloads=(Workload((1, 151_936)), Workload((16, 151_936))),
    cost=lambda itemsize, rows, vocab_size: (rows * (itemsize * vocab_size + 8), 0),
    eager=eager,
    options={"temperature": 0.8, "top_k": 50, "top_p": 0.9, "min_p": 0.02},
)
