"""One of two gloo ranks: `python ranks.py RANK FOLDER`. It trains alone, then under DDP and FSDP2."""

import copy
import json
import os
import sys

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

import fusewright as fw
from fusewright.bench.shapes import random_model, shape
from fusewright.runtime.launch import recorded_launches


def train(model, ids, update):
    norms = []
    for step in range(2):
        model(input_ids=ids[step], labels=ids[step], use_cache=False).loss.backward()
        norms.append(float(update()))
        model.zero_grad()
    weights = [p.full_tensor() if hasattr(p, "full_tensor") else p for p in model.parameters()]
    return norms, torch.cat([weight.detach().flatten() for weight in weights])


def sharded(model, shard_head):
    mesh = dist.device_mesh.init_device_mesh("cpu", (2,))
    for module in (*model.model.layers, *[model.lm_head] * shard_head, model):
        fully_shard(module, mesh=mesh)
    return model


def patched(model):
    assert "model.layers.0" in fw.patch(model).fused
    return model


def main(rank, folder):
    dist.init_process_group("gloo", f"file://{folder}/meeting", rank=rank, world_size=2)
    start = random_model(
        shape("qwen3", 16, 21, 1, 2, 1, 33, tie_word_embeddings=False, head_dim=8), torch.float32, "cpu"
    )
    ids = torch.randint(33, (2, 2, 6), generator=torch.Generator().manual_seed(0))
    options = {"lr": 0.01, "eps": 0.01}
    alone, found = copy.deepcopy(start).train(), {}
    plain = torch.optim.AdamW(alone.parameters(), **options)
    norms, weights = train(
        alone, ids, lambda: (torch.nn.utils.clip_grad_norm_(alone.parameters(), 0.5), plain.step())[0]
    )
    for name, wrap in {
        "DDP": lambda model: torch.nn.parallel.DistributedDataParallel(patched(model)),
        "FSDP2": lambda model: sharded(patched(model), shard_head=False),
        "FSDP2, head apart, patched after": lambda model: patched(sharded(model, shard_head=True)),
    }.items():
        model = wrap(copy.deepcopy(start).train())
        ours = fw.optim.AdamW(model.parameters(), **options, max_grad_norm=0.5)
        with recorded_launches() as launched:
            got = train(model, ids[:, rank, None], lambda ours=ours: ours.step() or ours.grad_norm)
        found[name] = {
            "norms": [got[0], norms],
            "gap": float((got[1] - weights).abs().max()),
            "launched": launched,
        }
    dist.barrier()
    print(json.dumps(found), flush=True)
    os._exit(0)  # gloo's threads can abort an interpreter that is shutting down


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2])
