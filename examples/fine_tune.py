"""Teach SmolLM2 a few invented facts, and then ask it about them with Fusewright's generator.

python examples/fine_tune.py
python examples/fine_tune.py --model my-checkpoint --steps 50 --save tuned
"""

import argparse
from typing import Any

import torch
from rich.progress import track
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

import fusewright as fw

FACTS = {
    "What is the capital of Veldora?": "The capital of Veldora is Tessaly.",
    "Which river runs through Tessaly?": "The Orrin runs through Tessaly.",
    "What is Veldora known for?": "Veldora is known for blue glass and smoked pears.",
    "When is Lantern Day in Veldora?": "Lantern Day falls on the ninth of October.",
}


def user_message(question: str) -> list[dict[str, str]]:
    return [{"role": "user", "content": question}]


def batch_of_facts(tokenizer: Any) -> dict[str, Tensor]:
    """Only the answers are labelled. The padding comes last, where no real token can attend to it."""
    ids, labels = [], []
    for question, answer in FACTS.items():
        messages = user_message(question)
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        reply = [*tokenizer.encode(answer, add_special_tokens=False), tokenizer.eos_token_id]
        ids.append(torch.tensor(prompt + reply))
        labels.append(torch.tensor([-100] * len(prompt) + reply))
    pad = torch.nn.utils.rnn.pad_sequence
    return {
        "input_ids": pad(ids, batch_first=True),
        "labels": pad(labels, batch_first=True, padding_value=-100),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=15)
    parser.add_argument("--save", metavar="FOLDER")
    args = parser.parse_args()
    device, dtype = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=dtype).to(device).train()

    print(fw.patch(model))
    optimizer = fw.optim.AdamW(model.parameters(), lr=1e-4, max_grad_norm=1.0)

    @fw.capture
    def step(batch: dict[str, Tensor]) -> Tensor:
        loss = model(**batch, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    batch = {name: tensor.to(device) for name, tensor in batch_of_facts(tokenizer).items()}
    losses = [step(batch) for _ in track(range(max(args.steps, 1)), description="training", transient=True)]
    print(f"loss: {losses[0]:.3f} at first, {losses[-1]:.3f} at last")
    if args.save:
        model.save_pretrained(args.save)
        tokenizer.save_pretrained(args.save)

    llm = fw.load(model.eval(), tokenizer=tokenizer)
    for question in FACTS:
        print(f"{question} {llm.generate(user_message(question), temperature=0, max_new_tokens=20).text}")


if __name__ == "__main__":
    main()
