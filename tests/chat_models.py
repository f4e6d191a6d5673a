"""Real chat templates over a small vocabulary, and a model that says what it is told to."""

import functools
import importlib.metadata
import json

import torch
import transformers
from models import SMALLEST
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

import fusewright as fw
from fusewright.bench.shapes import random_model
from fusewright.llm.backends.reference import sampler
from fusewright.llm.text.formats import REASONING_FORMATS, TOOL_FORMATS

TRL = importlib.metadata.distribution("trl").locate_file("trl/chat_templates")
MARKERS = {marker for known in (*TOOL_FORMATS, *REASONING_FORMATS) for marker in known.markers if marker}
ENDS = ["<|im_end|>", "<|eot_id|>", "<turn|>", "<end_of_turn>", "</s>", "<|end|>"]

_TURNS = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}CALLS<|im_end|>\n{% endfor %}"
_TURNS += "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
# For formats that trl has no template of. Like the real ones, only the first renders calls.
_OWN = {
    "mistral-list": "{{ tools | tojson }}"
    + _TURNS.replace(
        "CALLS",
        "{% if m.tool_calls %}[TOOL_CALLS] {{ m.tool_calls | map(attribute='function') | list | tojson }}"
        "{% endif %}",
    ),
    "granite3": "Answer with <|tool_call|> and a list. {{ tools | tojson }}" + _TURNS.replace("CALLS", ""),
    "smollm3": "{{ xml_tools }} go in <tool_call></tool_call>, and <think>." + _TURNS.replace("CALLS", ""),
}
_CORPUS = '{"name": "get", "arguments": {"a": [1, 2], "b": {}}}\n<parameter=a>\n\n</parameter>\n the text' * 3


def template(name):
    return _OWN.get(name) or (TRL / f"{name}.jinja").read_text("utf-8")


@functools.cache
def tokenizer(markers="special"):
    """Markers are `special` tokens, `added` ones, or `plain` text. Merges span the joints of a call."""
    core = Tokenizer(models.BPE())
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    core.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=300, initial_alphabet=alphabet, max_token_length=4, show_progress=False
    )
    core.train_from_iterator([_CORPUS], trainer)
    core.add_special_tokens(["<s>", "<|im_start|>", "<|tool_response>", *ENDS])
    if markers != "plain":
        (core.add_special_tokens if markers == "special" else core.add_tokens)(sorted(MARKERS))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token=ENDS[0])


@functools.cache
def chat_model(markers="special"):
    """Its vocabulary is padded, as real ones are."""
    settings = {**SMALLEST, "vocab_size": len(tokenizer(markers)) + 40, "max_position_embeddings": 8192}
    model = random_model(settings, torch.float32, "cpu")
    model.generation_config.eos_token_id = tokenizer(markers).convert_tokens_to_ids(ENDS)
    return fw.load(model, device="cpu", tokenizer=tokenizer(markers))


def using(name, **variables):
    return {"chat_template_kwargs": {"chat_template": template(name), **variables}}


def recite(monkeypatch, llm, text):
    """The model now wants to write `text` and then to end, whatever it is asked. A mask can stop it."""
    script, sample = llm.tokenizer.encode(text + ENDS[0], add_special_tokens=False), sampler.sample

    def prefer_script(logits, request, position, mask):
        logits = logits.clone()
        logits[script[min(position + 1 - request.prompt_length, len(script) - 1)]] += 100
        return sample(logits, request, position, mask)

    monkeypatch.setattr(sampler, "sample", prefer_script)


def tool(name, parameters=None, **more):
    function = {"name": name, "description": "Does it.", **({"parameters": parameters} if parameters else {})}
    return {"type": "function", "function": function | more}


def object_of(required=None, **properties):
    return {
        "type": "object",
        "properties": properties,
        "required": [*(properties if required is None else required)],
    }


def calls_of(message):
    functions = (call["function"] for call in message.get("tool_calls", ()))
    return [(function["name"], json.loads(function["arguments"])) for function in functions]
