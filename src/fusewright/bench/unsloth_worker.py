"""`unsloth_worker.py FOLDER CHECKPOINTING RESULT` times the step that `unsloth_baseline.save` wrote."""

import ast
import importlib
import sys


def main(folder: str, checkpointing: bool | str, result: str) -> None:
    loader = importlib.import_module("unsloth").FastLanguageModel  # it must come before transformers

    import torch

    from fusewright.bench.lora_step import ALPHA, RANK, LoraStep, adapters

    saved = torch.load(f"{folder}/step.pt")
    ids, dtype, weights = saved["ids"], saved["dtype"], saved.pop("adapters")
    options = {"max_seq_length": ids.shape[1], "use_gradient_checkpointing": checkpointing}
    precision = {"dtype": dtype, "load_in_4bit": False, "load_in_16bit": True}
    base, _ = loader.from_pretrained(folder, offload_embedding=False, **precision, **options)
    targets = sorted({name.split(".")[-4] for name in weights})  # as in q_proj.lora_A.default.weight
    pattern = rf".*\.({'|'.join(targets)})"  # from a list it would drop Gemma 4's per-layer projections
    model = loader.get_peft_model(base, RANK, pattern, ALPHA, **options)
    for name, adapter in adapters(model).items():
        adapter.data.copy_(weights.pop(name))
    if weights:
        raise ValueError(f"Unsloth does not train {next(iter(weights))}")
    loader.for_training(model, use_gradient_checkpointing=checkpointing)
    measurement = LoraStep(model, ids, dtype).measure()
    torch.save((measurement.loss, measurement.gradient, measurement.values), result)


if __name__ == "__main__":
    main(sys.argv[1], ast.literal_eval(sys.argv[2]), sys.argv[3])
