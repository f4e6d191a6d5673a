"""TRL's own trainers, on a patched model and on an unpatched one."""

import copy

import pytest
import torch
import transformers
from models import END, FAMILIES, SMALLEST, VOCABULARY, build, byte_tokenizer
from support import DEVICE, kernels

import fusewright as fw

trl, peft, datasets = (pytest.importorskip(name) for name in ("trl", "peft", "datasets"))
pytestmark = [pytest.mark.kernels, pytest.mark.slow]

HEAD = "token_statistics_kernel"
PROMPTS = ["a cat", "two dogs ran", "hi", "so it was"]
ANSWERS = [" sat", " off", " there!", " no"]


@pytest.fixture(autouse=True)
def triton_in_every_thread(monkeypatch):
    monkeypatch.setenv("FUSEWRIGHT_BACKEND", "triton")  # checkpointing recomputes in autograd's thread


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """TRL loads its reference model from where the policy came from."""
    build(SMALLEST | {"eos_token_id": END}).save_pretrained(path := tmp_path_factory.mktemp("model"))
    return path


def train(kind, folder, patched, rows, lora=False, trainer_options=None, **options):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder).to(DEVICE)
    if patched:
        assert "under TRL, only a frozen head" in fw.patch(model).fused["LlamaForCausalLM"]
    tokenizer = copy.deepcopy(byte_tokenizer())
    tokenizer.pad_token = tokenizer.eos_token
    arguments = getattr(trl, kind + "Config")(
        str(folder / "out"),
        per_device_train_batch_size=2,
        max_steps=3,
        optim="sgd",  # so that a wrong gradient gives as wrong a weight
        learning_rate=0.05,
        logging_steps=1,
        bf16=False,
        save_strategy="no",
        disable_tqdm=True,
        report_to=[],
        dataloader_pin_memory=False,
        **options,
    )
    adapter = peft.LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM", r=4) if lora else None
    transformers.set_seed(0)
    trainer = getattr(trl, kind + "Trainer")(
        model,
        args=arguments,
        train_dataset=datasets.Dataset.from_dict(rows),
        processing_class=tokenizer,
        peft_config=adapter,
        **trainer_options or {},
    )
    start = {name: p.detach().clone() for name, p in trainer.model.named_parameters() if p.requires_grad}
    trainer.train()
    moves = [p.detach() - start[name] for name, p in trainer.model.named_parameters() if p.requires_grad]
    return trainer, torch.cat([move.flatten() for move in moves])


def assert_same_run(kind, folder, rows, metrics, *launched, **options):
    with kernels("attention_kernel", "rms_norm_backward_kernel", *launched) as names:
        ours, got = train(kind, folder, True, rows, **options)
        count = len(names)
        theirs, want = train(kind, folder, False, rows, **options)
        assert len(names) == count  # nothing of ours reaches a model that is not patched
    assert want.norm() > 1e-4 and (got - want).norm() < 1e-3 * want.norm()
    for metric in ("loss", "grad_norm", *metrics):
        curves = ([step[metric] for step in run.state.log_history[:-1]] for run in (ours, theirs))
        assert next(curves) == pytest.approx(next(curves), rel=1e-3, abs=1e-5), metric
    assert ours.args.pad_to_multiple_of == theirs.args.pad_to_multiple_of
    assert (HEAD in names) == options.get("lora", False)
    return ours


def test_packed_sft_with_lora(folder):
    rows, metrics = {"prompt": PROMPTS * 2, "completion": ANSWERS * 2}, ["entropy", "mean_token_accuracy"]
    assert_same_run("SFT", folder, rows, metrics, "seq_bounds_kernel", lora=True, packing=True, max_length=32)


@pytest.mark.parametrize("lora", [False, True])
def test_dpo(folder, lora):
    rows = {"prompt": PROMPTS, "chosen": ANSWERS, "rejected": ANSWERS[::-1]}
    metrics = ["entropy", "logps/chosen", "logits/rejected", "rewards/margins"]
    trainer = assert_same_run(
        "DPO", folder, rows, metrics, lora=lora, **{"pad_to_multiple_of": 8} if lora else {}
    )
    assert lora or trainer.ref_model.config._attn_implementation == "sdpa"


@pytest.mark.parametrize("lora", [False, True])
def test_grpo(folder, lora):
    def reward(completion_ids, **_):
        return [sum(ids) / 1000 for ids in completion_ids]

    options = {"num_generations": 2, "max_completion_length": 3, "temperature": 0.7, "beta": 0.1}
    options |= {"lora": lora, "pad_to_multiple_of": 8, "trainer_options": {"reward_funcs": reward}}
    trainer = assert_same_run("GRPO", folder, {"prompt": PROMPTS}, ["reward", "entropy", "kl"], **options)
    assert lora or trainer.ref_model.config._attn_implementation == "sdpa"


@pytest.mark.parametrize("family", ["gemma3", "granite"])
def test_the_head_with_a_temperature_caps_scales_and_an_entropy_bonus(family):
    from trl.trainer.utils import add_fused_lm_head

    fw.patch(patched := copy.deepcopy(plain := build(FAMILIES[family])))
    ids = torch.randint(VOCABULARY, (1, 6), device=DEVICE)

    def results(model):
        model.lm_head.requires_grad_(False)
        out = model(ids, labels=ids.masked_fill(torch.arange(6, device=DEVICE) < 2, -100), fused_lm_head=True)
        objective = (out.log_probs * torch.arange(5, device=DEVICE)).sum() + out.entropy.sum()
        return dict(out), torch.autograd.grad(objective, model.model.norm.weight)

    for model in (patched, plain):
        add_fused_lm_head(model, 0.6, outputs=("log_probs", "entropy", "mean_logits", "is_top1"))
    with kernels(HEAD) as names:
        torch.testing.assert_close(results(patched), results(plain), rtol=1e-4, atol=1e-4)
        fw.unpatch(patched)
        results(patched)
    assert names.count(HEAD) == 1


@pytest.mark.skipif(trl.__version__.startswith("1.20."), reason="it scores every row")
def test_a_head_of_which_only_some_rows_count_is_left_to_trl():
    from trl.trainer.utils import add_fused_lm_head

    fw.patch(patched := copy.deepcopy(plain := build(SMALLEST | {"unpadded_vocab_size": 100})))
    ids = torch.randint(100, (1, 6), device=DEVICE)
    for model in (patched, plain):
        add_fused_lm_head(model.requires_grad_(False), outputs=("log_probs",))
    with kernels() as names:
        got, want = (model(ids, labels=ids, fused_lm_head=True).log_probs for model in (patched, plain))
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4)
    assert HEAD not in names
