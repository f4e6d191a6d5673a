"""Whole training runs of patched models."""

import copy
import json
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from models import SMALLEST, VOCABULARY, build, byte_tokenizer
from support import DEVICE, GPU, ROOT, SMOLLM, kernels, python

import fusewright as fw
from fusewright.bench.shapes import shape

TEXT = torch.tensor(list((ROOT / "LICENSE").read_bytes()))


def trainer(model, folder, optimizer, **options):
    rows = [
        {"input_ids": ids, "labels": ids.masked_fill(torch.arange(8) < i % 6, -100), "note": 0}
        for i, ids in enumerate(TEXT[300:348].view(6, 8))
    ]
    arguments = transformers.TrainingArguments(
        folder,
        per_device_train_batch_size=1,
        gradient_accumulation_steps=2,
        max_steps=3,
        save_steps=2,
        logging_steps=1,
        max_grad_norm=0 if isinstance(optimizer, fw.optim.AdamW) else 0.5,
        disable_tqdm=True,
        report_to=[],
        dataloader_pin_memory=False,
        **options,
    )

    def accuracy(found):
        return {"accuracy": (found.predictions.argmax(-1)[:, :-1] == found.label_ids[:, 1:]).mean()}

    return transformers.Trainer(
        model,
        arguments,
        train_dataset=rows,
        eval_dataset=rows[:2],
        compute_metrics=accuracy,
        optimizers=(optimizer, None),
    )


def fused_trainer(folder, **options):
    fw.patch(model := build())
    return trainer(
        model, folder, fw.optim.AdamW(model.parameters(), 0.01, eps=0.01, max_grad_norm=0.5), **options
    )


@pytest.mark.kernels
def test_trainer_accumulates_evaluates_saves_and_resumes(tmp_path):
    plain = trainer(
        model := build(), tmp_path / "plain", torch.optim.AdamW(model.parameters(), 0.01, eps=0.01)
    )
    ours, resumed = fused_trainer(tmp_path / "ours"), fused_trainer(tmp_path / "resumed")
    want = plain.train().training_loss, plain.evaluate()
    with kernels("linear_cross_entropy_kernel", "adamw_update_kernel", "cross_entropy_kernel"):
        got = ours.train().training_loss, ours.evaluate()
        resumed.train(str(tmp_path / "ours" / "checkpoint-2"))
    assert got[0] == pytest.approx(want[0], rel=1e-5)
    assert [got[1][name] for name in ("eval_loss", "eval_accuracy")] == pytest.approx(
        [want[1][name] for name in ("eval_loss", "eval_accuracy")], rel=1e-5
    )
    torch.testing.assert_close(ours.model.state_dict(), plain.model.state_dict())
    torch.testing.assert_close(resumed.model.state_dict(), ours.model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("precision", ["bf16", pytest.param("fp16", marks=pytest.mark.gpu)])
def test_trainer_in_mixed_precision(precision, tmp_path):
    exact, mixed = fused_trainer(tmp_path), fused_trainer(tmp_path, use_cpu=not GPU, **{precision: True})
    assert mixed.train().training_loss == pytest.approx(exact.train().training_loss, rel=0.01)
    model = mixed.accelerator.unwrap_model(mixed.model, keep_fp32_wrapper=False)
    ids = TEXT[None, :8].to(DEVICE)
    assert model.train()(ids, labels=ids).logits is None
    fw.unpatch(model)
    assert model(ids, labels=ids).logits is not None


@pytest.mark.kernels
@pytest.mark.slow
def test_ddp_and_fsdp2_on_two_ranks_equal_one_process(tmp_path):
    settings = {
        "TRITON_INTERPRET": "1",
        "FUSEWRIGHT_BACKEND": "triton",
        "CUDA_VISIBLE_DEVICES": "",
        "OMP_NUM_THREADS": "1",
    }
    with ThreadPoolExecutor() as pool:
        script = str(ROOT / "tests" / "hf" / "ranks.py")
        ranks = list(pool.map(lambda rank: python(script, rank, str(tmp_path), **settings), "01"))
    for done in ranks:
        assert done.returncode == 0, done.stderr[-3000:]
        found = json.loads(done.stdout.splitlines()[-1])
        assert len(found) == 3
        for name, run in found.items():
            assert (
                run["norms"][0] == pytest.approx(run["norms"][1], rel=1e-5) and min(run["norms"][0]) > 0.5
            ), name
            assert run["gap"] < 1e-6 and "adamw_update_kernel" in run["launched"], name
            assert ("linear_cross_entropy_kernel" in run["launched"]) == ("head apart" not in name)


def test_200_steps_on_real_text_are_as_close_as_two_precisions_are():
    """Without a GPU this is the reference path, on a smaller model."""
    settings = shape("qwen3", 128, 384, 2, 4, 2, VOCABULARY, head_dim=32) if GPU else SMALLEST
    starts = torch.randint(len(TEXT) - 64, (200, 16 if GPU else 2, 1))
    batches, start = TEXT[starts + torch.arange(64 if GPU else 16)].to(DEVICE), build(settings).train()

    def curve(autocast, fused):
        model, losses = copy.deepcopy(start), []
        optimizer = (fw.optim.AdamW if fused else torch.optim.AdamW)(model.parameters(), 1e-3)
        if fused:
            fw.patch(model)
        for ids in batches:
            with torch.autocast(DEVICE.type, torch.bfloat16, enabled=autocast):
                losses.append(model(ids, labels=ids, use_cache=False).loss)
            losses[-1].backward()
            optimizer.step()
            optimizer.zero_grad()
        return torch.stack(losses).detach()

    exact, plain = curve(False, False), curve(True, False)
    with kernels("linear_cross_entropy_kernel") if GPU else fw.backend("auto"):
        ours = curve(True, True)
    gaps = [(a - b).abs().mean().item() for a, b in ((plain, exact), (ours, exact), (ours, plain))]
    print(
        "unpatched to float32, patched to float32, patched to unpatched:", gaps, "last loss:", ours[-1].item()
    )
    assert ours[-20:].mean() < 0.6 * ours[0] and max(gaps[1:]) < 1.5 * gaps[0]


@pytest.mark.parametrize("real", [False, pytest.param(True, marks=[pytest.mark.hub, pytest.mark.gpu])])
def test_the_example_fine_tunes_and_then_generates(real, tmp_path):
    build().save_pretrained(tmp_path)
    byte_tokenizer().save_pretrained(tmp_path)
    done = python(str(ROOT / "examples" / "fine_tune.py"), "--model", SMOLLM if real else str(tmp_path))
    assert done.returncode == 0, done.stderr
    first, last = map(float, re.search(r"loss: (\S+) at first, (\S+) at last", done.stdout).groups())
    assert last < first and "What is Veldora known for?" in done.stdout
    assert not real or "The capital of Veldora is Tessaly." in done.stdout
