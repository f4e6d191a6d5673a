"""Teach SmolLM2 to answer in capitals by GRPO, with rollouts from Fusewright's generator. It needs peft.

The reward is the share of capitals, and there is no KL penalty, so nothing keeps the answers sensible.

python examples/grpo.py
python examples/grpo.py --model my-checkpoint --steps 50 --save adapter
"""

import argparse
from typing import Any

import peft
import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

import fusewright as fw

QUESTIONS = (
    "What is a cat?",
    "Name a colour.",
    "Where is Paris?",
    "Say hello.",
    "What is rain?",
    "Who are you?",
)
SYSTEM = {"role": "system", "content": "ANSWER IN CAPITAL LETTERS."}
# The model's own distribution, whatever the checkpoint suggests: that is what the log-probabilities describe.
SAMPLING: dict[str, Any] = {
    "temperature": 1.0,
    "top_k": 0,
    "top_p": 1.0,
    "min_p": 0.0,
    "repetition_penalty": 1.0,
}
CLIP = 0.2


def reward(text: str) -> float:
    return sum("A" <= letter <= "Z" for letter in text) / max(len(text), 1)


def padded(rows: list[list[Any]], value: float, device: torch.device) -> Tensor:
    """The padding comes last, where no real token can attend to it."""
    return torch.nn.utils.rnn.pad_sequence([torch.tensor(row) for row in rows], True, value).to(device)


def grpo_loss(
    model: Any, prompts: list[list[int]], rollouts: list[fw.Completion], advantages: Tensor
) -> tuple[Tensor, Tensor]:
    """The clipped objective, and the mean gap between the trainer's and the generator's log-probabilities."""
    pairs, device = list(zip(prompts, rollouts, strict=True)), model.device
    ids = padded([prompt + done.token_ids for prompt, done in pairs], 0, device)
    is_new = (
        padded([[0] * len(prompt) + [1] * len(done.token_ids) for prompt, done in pairs], 0, device)[:, 1:]
        > 0
    )
    logits = model(input_ids=ids[:, :-1], use_cache=False).logits[is_new]
    logprobs = -F.cross_entropy(logits.float(), ids[:, 1:][is_new], reduction="none")
    log_ratio = logprobs - torch.tensor([p for done in rollouts for p in done.logprobs or ()], device=device)
    ratio, advantage = log_ratio.exp(), advantages.to(device).repeat_interleave(is_new.sum(1))
    objective = torch.minimum(ratio * advantage, ratio.clamp(1 - CLIP, 1 + CLIP) * advantage)
    return -objective.mean(), log_ratio.detach().abs().mean()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=15)
    parser.add_argument("--group", type=int, default=8, help="rollouts of each of a step's two questions")
    parser.add_argument("--lr", type=float, default=1e-3)
    parser.add_argument("--save", metavar="FOLDER")
    args = parser.parse_args()
    torch.manual_seed(0)
    device, dtype = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    base = AutoModelForCausalLM.from_pretrained(args.model, dtype=dtype).to(device)
    model = peft.get_peft_model(base, peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear"))
    fw.patch(model)
    optimizer = fw.optim.AdamW(
        [p for p in model.parameters() if p.requires_grad], lr=args.lr, max_grad_norm=1.0
    )

    llm = fw.load(model, tokenizer=tokenizer, device=device)
    encoded = [llm.encode([SYSTEM, {"role": "user", "content": question}]) for question in QUESTIONS]
    for step in range(args.steps):
        prompts = [encoded[(2 * step + i) % len(encoded)] for i in range(2) for _ in range(args.group)]
        rollouts = llm.generate_batch(prompts, max_new_tokens=12, logprobs=0, seed=step, **SAMPLING)
        rewards = torch.tensor([reward(done.text or "") for done in rollouts]).view(-1, args.group)
        advantages = (rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-4)
        loss, gap = grpo_loss(model, prompts, rollouts, advantages.flatten())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        llm.sync_weights()
        print(f"step {step}: reward {rewards.mean():.3f}, gap {gap:.1e}, {rollouts[0].text!a}", flush=True)
    if args.save:
        model.save_pretrained(args.save)


if __name__ == "__main__":
    main()
