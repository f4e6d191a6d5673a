"""An MTP head in transformers' modules, and a tiny Qwen3.5 that has learnt a language together with its head.

`python tests/mtp_model.py` trains it again, in about two minutes on one core.
"""

from pathlib import Path

import torch
import torch.nn.functional as F
from published import publish, published_config, published_tensors

from fusewright.bench.mtp_head import add_mtp_head
from fusewright.bench.shapes import random_model, shape

TRAINED = Path(__file__).parent / "data" / "mtp"
SETTINGS = shape(
    "qwen3_5_text", 64, 128, 2, 2, 1, 64,
    layer_types=["linear_attention", "full_attention"],
    head_dim=128,
    linear_num_key_heads=1,
    linear_num_value_heads=2,
    max_position_embeddings=256,
    mtp_num_hidden_layers=1,
    rope_parameters={
        "rope_type": "default",
        "rope_theta": 100.0,
        "partial_rotary_factor": 0.25,
        "mrope_section": [6, 5, 5],
        "mrope_interleaved": True,
    },
    tie_word_embeddings=False,
)  # fmt: skip
LENGTH, FAR = 64, 7


def run_head(model, hidden, next_tokens):
    """The head's normed output, at every position of `[batch, positions]`."""
    head, positions = model.mtp, torch.arange(hidden.shape[1], device=hidden.device).expand(3, 1, -1)
    embedded = head.pre_fc_norm_embedding(model.model.embed_tokens(next_tokens))
    x = head.fc(torch.cat((embedded, head.pre_fc_norm_hidden(hidden)), -1))
    return head.norm(head.layers[0](x, position_embeddings=model.model.rotary_emb(x, positions)))


@torch.no_grad()
def draft_logits(model, tokens, count):
    """Of greedy drafts after `tokens`, each computed from the start."""
    ids, logits = torch.tensor([tokens], device=model.device), []
    hidden, ids = model.model(ids[:, :-1]).last_hidden_state, ids[:, 1:]
    for _ in range(count):
        out = run_head(model, hidden, ids)[:, -1:]
        logits.append(model.lm_head(out))
        hidden, ids = torch.cat((hidden, out), 1), torch.cat((ids, logits[-1].argmax(-1)), 1)
    return torch.cat(logits, 1)[0]


def texts(count, length, generator):
    """A token is three digits in base 4, which follow from the tokens 1, 2 and `FAR` before it.

    So the head needs its token, the hidden state and its attention. One token in ten is random instead.
    """
    tokens = torch.randint(64, (count, length), generator=generator)
    for t in range(FAR, length):
        digits = tokens[:, t - 1] // 4, tokens[:, t - 2] // 16 + 1, tokens[:, t - FAR]
        follows = torch.rand(count, generator=generator) > 0.1
        tokens[follows, t] = sum(digit % 4 * 4**i for i, digit in enumerate(digits))[follows]
    return tokens


def save(model, settings, folder):
    """As Qwen3.5 is published, with the head in a shard of its own."""
    tensors = published_tensors(model, settings)
    head = {name: tensors.pop(name) for name in list(tensors) if name.startswith("mtp.")}
    tensors = {name: tensor for name, tensor in tensors.items() if "visual" not in name}
    return publish(folder, published_config(settings), text=tensors, mtp=head)


def train(steps=500):
    """The head is barely taught to go on from its own output, so its later drafts are often wrong."""
    generator = torch.Generator().manual_seed(0)
    model = add_mtp_head(random_model(SETTINGS, torch.float32, "cpu"))
    for norm in (model.model.norm, model.mtp.norm):  # so that to take h before its norm is far off
        norm.weight.data.normal_(-1, 1, generator=generator)
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95))
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 6e-3, steps, cycle_momentum=False)
    for step in range(steps):
        tokens = texts(16, LENGTH + 3, generator)
        hidden, losses = model.model(tokens[:, :LENGTH], use_cache=False).last_hidden_state, []
        for ahead in (1, 2, 3):
            following = tokens[:, ahead : ahead + LENGTH]
            losses.append(F.cross_entropy(model.lm_head(hidden)[:, FAR:].mT, following[:, FAR:]))
            hidden = run_head(model, hidden, following) if ahead < 3 else None
        optimizer.zero_grad()
        (losses[0] + losses[1] + 0.01 * losses[2]).backward()
        optimizer.step()
        schedule.step()
        if step % 50 == 0:
            print(step, [round(loss.item(), 3) for loss in losses], flush=True)
    return model


if __name__ == "__main__":
    save(train().bfloat16(), SETTINGS, TRAINED)
