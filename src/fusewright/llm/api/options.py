"""Generation options: the caller's, over the checkpoint's, over transformers' defaults."""

import hashlib
import math
import numbers
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypedDict

import torch

from fusewright.llm.engine.request import MAX_TOP_LOGPROBS, SamplingParams
from fusewright.llm.text.schemas import Constraint, check_constraint
from fusewright.llm.text.tools import Tools, check_tools
from fusewright.ops.sample.filters import Filters
from fusewright.runtime.checks import Checks

DEFAULT_TOP_K = 50  # what transformers samples with when nothing says otherwise

# What `resolve` reads from a generation config.
CHECKPOINT_SETTINGS = frozenset(
    "do_sample temperature top_k top_p min_p repetition_penalty max_new_tokens max_length stop_strings"
    " eos_token_id suppress_tokens".split()
)


class GenerateKwargs(TypedDict, total=False):
    """The options of every call that generates. None means the same as leaving one out."""

    max_new_tokens: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    repetition_penalty: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    logit_bias: Mapping[int, float] | None
    logprobs: int | None
    seed: int | None
    stop: str | Sequence[str] | None
    stop_token_ids: Sequence[int] | None
    ignore_eos: bool | None
    skip_special_tokens: bool | None
    allow_special_tokens: bool | None
    chat_template_kwargs: Mapping[str, Any] | None
    json_schema: Mapping[str, Any] | str | type | None
    regex: str | None
    grammar: str | None
    tools: Sequence[Mapping[str, Any]] | None
    tool_choice: str | Mapping[str, Any] | None
    parallel_tool_calls: bool | None


@dataclass(frozen=True)
class Options:
    sampling: SamplingParams  # but for its seed, which `params` derives for each prompt
    seed: int
    max_new_tokens: int | None
    max_length: int | None  # prompt included; only a checkpoint sets it
    stop: tuple[str, ...]
    skip_special_tokens: bool
    allow_special_tokens: bool
    ignore_eos: bool
    chat_template_kwargs: Mapping[str, Any]
    constraint: Constraint | None
    tools: Tools | None

    def params(self, index: int) -> SamplingParams:
        """Each prompt of a batch has its own random stream, whichever row and moment it gets."""
        digest = hashlib.blake2b(f"{self.seed} {index}".encode(), digest_size=7).digest()
        return replace(self.sampling, seed=int.from_bytes(digest))


def resolve(
    kwargs: Mapping[str, Any],
    generation_config: Mapping[str, Any],
    vocab_size: int = 2**24,
    owner: str = "generate",
) -> Options:
    check = Checks(owner)
    if unknown := [name for name in kwargs if name not in GenerateKwargs.__annotations__]:
        check.fail(
            "an option", f"be one of {', '.join(GenerateKwargs.__annotations__)}", unknown[0], TypeError
        )
    given = {name: value for name, value in kwargs.items() if value is not None}
    stored = {name: value for name, value in generation_config.items() if value is not None}
    if stored.get("do_sample", False) not in (True, False):
        check.fail("do_sample", "be true or false", repr(stored["do_sample"]), TypeError)
    stored["temperature"] = stored.get("temperature", 1.0) if stored.get("do_sample") else 0.0
    get = {**stored, **given}.get

    top_k = get("top_k", DEFAULT_TOP_K)
    if isinstance(top_k, numbers.Integral) and top_k == -1:  # off, as in vLLM and llama.cpp
        top_k = 0
    filters = Filters.checked(check, get("temperature", 0), top_k, get("top_p"), get("min_p"))
    if filters.temperature == 0 and "temperature" not in given and given.keys() & {"top_k", "top_p", "min_p"}:
        warnings.warn("top_k, top_p and min_p do nothing in greedy decoding; set a temperature", stacklevel=4)
    penalty = get("repetition_penalty", 1.0)
    check.number("repetition_penalty", penalty, 1e-6, 1e6)
    for name in ("presence_penalty", "frequency_penalty"):
        check.number(name, given.get(name, 0), -2, 2)
    check.integer("logprobs", given.get("logprobs", 0), 0, MAX_TOP_LOGPROBS)
    for name in ("max_new_tokens", "max_length"):
        check.integer(name, get(name, 0), 0)

    seed = given.get("seed")
    if seed is None:  # follows torch.manual_seed, and a greedy run leaves that stream alone
        seed = int(torch.randint(2**62, (), device="cpu")) if filters.temperature else 0
    check.integer("seed", seed, -(2**64), 2**64)

    stop_name = "stop" if "stop" in given else "stop_strings"
    stop = get(stop_name, ())
    stop = (stop,) if isinstance(stop, str) else stop
    if not isinstance(stop, (list, tuple, set)) or not all(isinstance(text, str) for text in stop):
        check.fail(stop_name, "be a string or a list of strings", repr(stop), TypeError)
    if "" in stop:
        check.fail(stop_name, "hold no empty string", repr(stop))
    for name in ("ignore_eos", "skip_special_tokens", "allow_special_tokens", "parallel_tool_calls"):
        if not isinstance(given.get(name, False), bool):
            check.fail(name, "be True or False", repr(given[name]), TypeError)
    if not isinstance(template := given.get("chat_template_kwargs", {}), Mapping):
        check.fail("chat_template_kwargs", "be a dict", type(template).__name__, TypeError)
    tools = check_tools(
        given.get("tools", ()), given.get("tool_choice", "auto"), given.get("parallel_tool_calls", True)
    )
    if tools is not None and template.get("tools"):
        raise ValueError("tools are given both as an option and in chat_template_kwargs")

    eos_ids = stored.get("eos_token_id", ())
    eos_ids = [eos_ids] if isinstance(eos_ids, numbers.Integral) else eos_ids
    if not isinstance(eos_ids, (list, tuple)) or not all(isinstance(i, numbers.Integral) for i in eos_ids):
        check.fail("eos_token_id", "be an integer or a list of them", repr(eos_ids))
    stop_token_ids = _token_ids(check, "stop_token_ids", given.get("stop_token_ids", ()), vocab_size)
    suppressed = _token_ids(check, "suppress_tokens", stored.get("suppress_tokens", ()), 2**31)
    banned = {token: -math.inf for token in suppressed if token < vocab_size}  # transformers ignores the rest
    sampling = SamplingParams(
        *filters,
        repetition_penalty=float(penalty),
        presence_penalty=float(given.get("presence_penalty", 0)),
        frequency_penalty=float(given.get("frequency_penalty", 0)),
        logit_bias=banned | _logit_bias(check, given.get("logit_bias", {}), vocab_size),
        logprobs=min(int(given["logprobs"]), vocab_size) if "logprobs" in given else None,
        stop_token_ids=frozenset(stop_token_ids).union(() if given.get("ignore_eos") else eos_ids),
    )
    return Options(
        sampling=sampling,
        seed=int(seed),
        max_new_tokens=get("max_new_tokens"),
        max_length=get("max_length"),
        stop=tuple(stop),
        skip_special_tokens=given.get("skip_special_tokens", True),
        allow_special_tokens=given.get("allow_special_tokens", False),
        ignore_eos=given.get("ignore_eos", False),
        chat_template_kwargs=template,
        constraint=check_constraint(given),
        tools=tools,
    )


def _token_ids(check: Checks, name: str, ids: Any, vocab_size: int) -> list[int]:
    if not isinstance(ids, (list, tuple, set, frozenset, range)):
        check.fail(name, "be a list of token ids", f"{ids!r:.60}", TypeError)
    for token in ids:
        check.integer(f"each token id in {name}", token, 0, vocab_size - 1)
    return [int(token) for token in ids]


def _logit_bias(check: Checks, bias: Any, vocab_size: int) -> dict[int, float]:
    """Ids may be strings of digits, as they are in JSON. A bias of -inf bans its token."""
    if not isinstance(bias, Mapping):
        check.fail("logit_bias", "be a dict from token ids to numbers", type(bias).__name__, TypeError)
    ids = [int(key) if isinstance(key, str) and key.isdecimal() else key for key in bias]
    for value in bias.values():
        if not (isinstance(value, float) and value == -math.inf):
            check.number("each value of logit_bias", value, -1e30, 1e30)
    return dict(zip(_token_ids(check, "logit_bias", ids, vocab_size), map(float, bias.values()), strict=True))
