"""Writes `data/` from the released code, commit b95b646. It needs a WebGPU adapter; lavapipe will do.

    mkdir /tmp/release && git archive b95b646 src | tar -x -C /tmp/release
    PYTHONPATH=/tmp/release/src:tests .venv/bin/python -m released.record

The files stand for what users already have, so never record them again to make a test pass.
"""

import pickle
import typing
from pathlib import Path

import torch
from released import examples, interface

import fusewright as fw

DATA = Path(__file__).parent / "data"


def write_snapshot(name, entries):
    lines = ["# Written by record.py from the released code. interface.py explains the format."]
    lines += [f"{key}: {description}" for key, description in entries.items()]
    (DATA / name).write_text("\n".join(lines) + "\n", "utf-8")


def record_interface():
    write_snapshot("interface.txt", interface.describe_all())
    instances = examples.webgpu_instances(fw.webgpu.ComputeEngine())
    write_snapshot("interface-webgpu.txt", interface.describe_instances(instances))
    (keywords,) = typing.get_args(typing.get_type_hints(fw.LLM.generate)["options"])
    write_snapshot("generation-options.txt", dict.fromkeys(keywords.__annotations__, interface.EXISTS))


def record_modules():
    for name, (build, make_inputs) in examples.MODULES.items():
        module, inputs = build(), make_inputs()
        for tensor in module.state_dict().values():
            tensor.normal_(std=0.5)
        outputs = examples.outputs(module, inputs)
        torch.save(
            {"state_dict": module.state_dict(), "inputs": inputs, "outputs": outputs}, DATA / f"{name}.pt"
        )
        torch.save(module, DATA / f"{name}.pickled.pt")


def record_adamw():
    dtypes = torch.float32, torch.bfloat16, torch.bfloat16
    params = [torch.randn(8, 25).to(dtype).requires_grad_() for dtype in dtypes]
    optimizer = examples.adamw(params)
    for scale in (1.0, torch.nan, 1.0):  # the second step is skipped
        examples.step(optimizer, [torch.randn_like(param) * scale for param in params])
    torch.save(optimizer, DATA / "AdamW.pickled.pt")
    torch.save({"state_dict": optimizer.state_dict(), "params": params}, DATA / "AdamW.pt")
    examples.step(optimizer, grads := [torch.randn_like(param) for param in params])
    after = {"params": params, "state": optimizer.state_dict()["state"], "grad_norm": optimizer.grad_norm}
    torch.save({"grads": grads, **after}, DATA / "AdamW.next-step.pt")


def record_quantized_weights():
    for format in ("int8", "int4"):
        weight, x = fw.quantize(torch.randn(6, 80), format, group_size=32), torch.randn(3, 80)
        torch.save(weight, DATA / f"QuantizedWeight-{format}.pickled.pt")
        expected = {"x": x, "dequantized": fw.dequantize(weight), "output": fw.quantized_linear(x, weight)}
        torch.save(expected, DATA / f"QuantizedWeight-{format}.pt")


def record_llm_objects():
    (DATA / "Completion.pickle").write_bytes(pickle.dumps(fw.Completion("Hello", [7, 8, 2], "stop")))
    for family in examples.MODEL_CONFIGS:
        (DATA / f"config-{family}.pickle").write_bytes(pickle.dumps(examples.llm(family).config))


if __name__ == "__main__":
    if Path(fw.__file__).resolve().is_relative_to(DATA.resolve().parents[2] / "src"):
        raise SystemExit("fusewright was imported from this checkout; put the release on PYTHONPATH")
    print(f"Recording from {fw.__file__}")
    for record in (
        record_interface,
        record_modules,
        record_adamw,
        record_quantized_weights,
        record_llm_objects,
    ):
        torch.manual_seed(0)
        record()
