"""One of two gloo ranks: `python lora_ranks.py RANK FOLDER`. It asserts that LoRA's gradients are PEFT's."""

import copy
import os
import sys

import peft
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

import fusewright as fw
from fusewright.bench.shapes import random_model, shape


def gradients(model, ids):
    model.zero_grad()
    model(input_ids=ids, labels=ids, use_cache=False).loss.backward()
    grads = [p.grad for p in model.parameters() if p.requires_grad]
    return [grad.full_tensor() if hasattr(grad, "full_tensor") else grad for grad in grads]


def sharded(model):
    mesh = dist.device_mesh.init_device_mesh("cpu", (2,))
    for module in (*model.base_model.model.model.layers, model):
        fully_shard(module, mesh=mesh)
    return model


def main(rank, folder):
    dist.init_process_group("gloo", f"file://{folder}/meeting", rank=rank, world_size=2)
    torch.manual_seed(0)
    config = peft.LoraConfig(r=16, target_modules="all-linear", init_lora_weights=False)
    base = random_model(shape("qwen2", 16, 24, 2, 2, 1, 33), torch.float32, "cpu")
    plain = peft.get_peft_model(base, config).train()
    batches = torch.randint(33, (2, 2, 6), generator=torch.Generator().manual_seed(0))
    start, wanted = copy.deepcopy(plain), [gradients(plain, ids) for ids in batches]
    del sys.modules["peft.tuners.lora.layer"].Linear.forward  # so that only the fused path can run
    for wrap in (torch.nn.parallel.DistributedDataParallel, sharded):
        for checkpointing in (False, True):
            fw.patch(model := copy.deepcopy(start))
            if checkpointing:
                model.gradient_checkpointing_enable({"use_reentrant": False})
            model = wrap(model)
            for ids, want in zip(batches, wanted, strict=True):
                torch.testing.assert_close(gradients(model, ids[rank, None]), want)
    dist.barrier()
    os._exit(0)  # gloo's threads can abort an interpreter that is shutting down


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2])
