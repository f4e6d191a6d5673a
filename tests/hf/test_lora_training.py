"""Whole LoRA runs of patched models."""

import copy
import json
import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from models import build
from support import DEVICE, ROOT, SMOLLM, python

import fusewright as fw
from fusewright.bench import lora, lora_step, unsloth_baseline

peft = pytest.importorskip("peft")

TEXT = (ROOT / "LICENSE").read_text("utf-8")


def assert_curves_are_close(base, tokens, batch, lr, steps=200):
    """In bfloat16, patched and not, against float32. All start from weights that bfloat16 holds exactly."""
    starts = torch.randint(len(tokens) - batch[1], (steps, batch[0], 1))
    batches = tokens[starts + torch.arange(batch[1])].to(DEVICE)

    def curve(dtype, fused):
        torch.manual_seed(0)
        config = peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear")
        model, losses = copy.deepcopy(base), []
        for parameter in model.parameters():
            parameter.data = parameter.data.bfloat16().to(dtype)
        model = peft.get_peft_model(model, config).train()
        for name, parameter in model.named_parameters():
            if "lora_A" in name:
                parameter.data = parameter.data.bfloat16().float()
        optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr, fused=True)
        with pytest.MonkeyPatch.context() as patch:
            if fused:
                fw.patch(model)
                patch.delattr(peft.tuners.lora.Linear, "forward")  # so that only the fused path can run
            for ids in batches:
                with torch.autocast(DEVICE.type, torch.bfloat16, enabled=dtype != torch.float32):
                    loss = model(input_ids=ids, labels=ids, use_cache=False).loss
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()
                losses.append(loss.detach())
        return torch.stack(losses)

    exact, plain, ours = (
        curve(torch.float32, False),
        curve(torch.bfloat16, False),
        curve(torch.bfloat16, True),
    )
    gaps = [(a - b).abs().mean().item() for a, b in ((plain, exact), (ours, exact), (ours, plain))]
    first, last = ours[: steps // 10].mean().item(), ours[-steps // 10 :].mean().item()
    print("unpatched to float32, patched to float32, patched to unpatched:", gaps, "loss:", first, last)
    assert last < 0.9 * first and gaps[1] < 1.5 * gaps[0] and gaps[2] < 2 * gaps[0]


def test_200_steps_are_as_close_as_two_precisions_are():
    assert_curves_are_close(build(), torch.tensor(list(TEXT.encode())), (2, 32), 1e-3)


@pytest.mark.gpu
@pytest.mark.hub
def test_200_steps_on_smollm2_are_as_close_as_two_precisions_are():
    tokens = transformers.AutoTokenizer.from_pretrained(SMOLLM)(TEXT, return_tensors="pt").input_ids[0]
    base = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM).to(DEVICE)
    assert_curves_are_close(base, tokens, (10, 128), 3e-5)


@pytest.mark.slow
def test_ddp_and_fsdp2_on_two_ranks_equal_one_process(tmp_path):
    script = str(ROOT / "tests" / "hf" / "lora_ranks.py")
    settings = {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    with ThreadPoolExecutor() as pool:
        for done in pool.map(lambda rank: python(script, rank, str(tmp_path), **settings), "01"):
            assert done.returncode == 0, done.stderr[-3000:]


def test_the_benchmark_compares_each_case_with_peft(run, monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)  # spares the suite a C++ compiler
    code, out, err = run("bench", "lora", "--device", "cpu", "--json")
    *steps, head = json.loads(out)["results"]
    assert code == 0 and len({step["case"] for step in steps}) == 4, err
    assert all(step["ours"] > 0 and {"eager", "compiled"} <= step["rivals"].keys() for step in steps)
    assert "75% ignored" in head["case"] and "without skip_ignored" in head["note"]


def test_the_benchmark_refuses_a_rival_with_other_adapters(run, monkeypatch):
    def shuffle(model):
        for adapter in lora_step.adapters(model).values():
            adapter.data = adapter.data.roll(1, 1)

    monkeypatch.setattr(lora, "CASES", lora.CASES[:1])
    monkeypatch.setattr(lora, "compile_layers", shuffle)
    code, _, err = run("bench", "lora", "--device", "cpu")
    assert code == 1 and "first gradient differs from compiled's" in err


UNSLOTH = """
import os, peft, transformers
assert os.environ["UNSLOTH_DISABLE_STATISTICS"] and os.environ["HF_HUB_OFFLINE"]

class FastLanguageModel:
    def from_pretrained(folder, dtype, **options):
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype), tokenizer

    def get_peft_model(model, r, targets, alpha, **options):
        return peft.get_peft_model(model, peft.LoraConfig(r=r, lora_alpha=alpha, target_modules=targets))

    def for_training(model, **options):
        model.train()
"""


@pytest.mark.slow
@pytest.mark.parametrize("works", [True, False])
def test_unsloths_process_gets_the_same_step_or_its_failure_is_noted(works, run, monkeypatch, tmp_path):
    """Unsloth needs a GPU and is no dependency, so PEFT stands in for it."""
    (tmp_path / "unsloth.py").write_text(UNSLOTH if works else "raise ImportError('no driver')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setattr(unsloth_baseline, "is_installed", lambda device: True)
    monkeypatch.setattr(unsloth_baseline, "settings", lambda *_: {"unsloth": unsloth_baseline.Setting(False)})
    monkeypatch.setattr(lora, "CASES", lora.CASES[-1:])
    monkeypatch.setattr(lora, "compile_layers", lambda model: None)
    code, out, err = run("bench", "lora", "--device", "cpu", "--json")
    step = json.loads(out)["results"][0]
    assert code == 0 and ("unsloth" in step["rivals"]) == works, err
    assert works or ("unsloth failed" in step["note"] and "no driver" in err)
