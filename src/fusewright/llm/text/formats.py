"""How each family writes its reasoning and its tool calls.

One declaration drives the parser, the grammar of `tool_choice`, and the history of a template without calls.
"""

import hashlib
from collections.abc import Container
from dataclasses import dataclass, replace
from itertools import chain
from typing import Literal, NamedTuple


class ReasoningFormat(NamedTuple):
    open: str
    close: str

    @property
    def markers(self) -> tuple[str, ...]:
        return self.open.removesuffix("thought"), self.close  # Gemma's token is followed by a channel's name


@dataclass(frozen=True)
class ToolFormat:
    signs: tuple[str, ...]  # a chat template that holds any of these has this format
    open: str
    call: str  # with NAME and ARGUMENTS in their places
    close: str = ""
    syntax: Literal["json", "xml", "gemma", "python"] = "json"  # of the arguments
    is_list: bool = False  # one block holds all the calls, as [call, call]
    between: str = ""  # the blocks, where each call has its own
    is_bare: bool = False  # an answer may be a call without `open`
    is_parallel: bool = True  # a turn may have several calls
    end_token: str = ""  # follows the calls, in place of the end of the turn
    has_short_ids: bool = False  # the template takes only what `call_id` gives

    @property
    def pieces(self) -> tuple[str, str, str]:
        """The text before the name, between it and the arguments, and after them."""
        prefix, rest = self.call.split("NAME")
        infix, suffix = rest.split("ARGUMENTS")
        return prefix, infix, suffix

    @property
    def markers(self) -> tuple[str, ...]:
        """What a vocabulary may have a token for."""
        inner = (GEMMA_QUOTE,) if self.syntax == "gemma" else ("[ARGS]", MISTRAL_CALL_ID)
        return self.open, self.close, *inner


class AnswerSyntax(NamedTuple):
    """What one answer may hold besides content."""

    reasoning: ReasoningFormat | None = None
    starts_in_reasoning: bool = False  # the prompt has opened it
    calls: ToolFormat | None = None
    is_harmony: bool = False  # then without `reasoning`, the prompt has opened the final message

    @property
    def markers(self) -> set[str]:
        if self.is_harmony:
            return {START, CHANNEL, CONSTRAIN, MESSAGE, END, *HARMONY_END_TOKENS}
        return {marker for known in (self.reasoning, self.calls) if known for marker in known.markers}


GEMMA_QUOTE = '<|"|>'
MISTRAL_CALL_ID = "[CALL_ID]"  # some Mistral models write an id of their own after the name
_OBJECT = '{"name": "NAME", "arguments": ARGUMENTS}'

QWEN_XML = ToolFormat(
    ("<parameter=",), "<tool_call>", "\n<function=NAME>\nARGUMENTS</function>\n", "</tool_call>",
    syntax="xml", between="\n",
)  # fmt: skip
GEMMA = ToolFormat(
    ("<|tool_call>",), "<|tool_call>", "call:NAME{ARGUMENTS}", "<tool_call|>",
    syntax="gemma", end_token="<|tool_response>",
)  # fmt: skip
LFM = ToolFormat(
    ("<|tool_call_start|>", "List of tools: "), "<|tool_call_start|>", "NAME(ARGUMENTS)", "<|tool_call_end|>",
    syntax="python", is_list=True,
)  # fmt: skip
MISTRAL = ToolFormat(("[ARGS]",), "[TOOL_CALLS]", "NAME[ARGS]ARGUMENTS", has_short_ids=True)
MISTRAL_LIST = ToolFormat(("[TOOL_CALLS]",), "[TOOL_CALLS]", _OBJECT, is_list=True, has_short_ids=True)
PHI = ToolFormat(("<|/tool|>",), "<|tool_call|>", _OBJECT, "<|/tool_call|>", is_list=True)
GRANITE_3 = ToolFormat(("<|tool_call|>",), "<|tool_call|>", _OBJECT, is_list=True)
LLAMA = ToolFormat(
    ("Environment: ipython",), "<|python_tag|>", '{"name": "NAME", "parameters": ARGUMENTS}',
    is_bare=True, is_parallel=False,
)  # fmt: skip
HERMES = ToolFormat(("</tool_call>",), "<tool_call>", f"\n{_OBJECT}\n", "</tool_call>", between="\n")
# For a model that has learnt no format. Allowed a second call by a grammar, it repeats the first for ever.
TAUGHT = replace(HERMES, is_parallel=False)

# gpt-oss's answer is a series of messages. The header of each has a channel, and that of a call a recipient.
START, MESSAGE, END = "<|start|>", "<|message|>", "<|end|>"
CHANNEL, CONSTRAIN = "<|channel|>", "<|constrain|>"
HARMONY_END_TOKENS = ("<|return|>", "<|call|>")  # of the answer
HARMONY_REASONING = ReasoningFormat(f"{CHANNEL}analysis{MESSAGE}", f"{CHANNEL}final{MESSAGE}")
HARMONY = ToolFormat(
    (HARMONY_REASONING.close,), " to=functions.", f"NAME{MESSAGE}ARGUMENTS", is_parallel=False
)

# The first to match wins.
TOOL_FORMATS = (QWEN_XML, GEMMA, LFM, MISTRAL, MISTRAL_LIST, PHI, GRANITE_3, LLAMA, HERMES)
REASONING_FORMATS = (
    ReasoningFormat("<|channel>thought", "<channel|>"),
    ReasoningFormat("[THINK]", "[/THINK]"),
    ReasoningFormat("<think>", "</think>"),
)


def is_harmony(template: str) -> bool:
    return any(sign in template for sign in HARMONY.signs)


def find_tool_format(template: str) -> ToolFormat | None:
    if is_harmony(template):
        return HARMONY
    if "<arg_key>" in template:  # GLM puts another syntax between Hermes's tags
        return None
    return next((known for known in TOOL_FORMATS if any(sign in template for sign in known.signs)), None)


def find_reasoning_format(template: str, added_tokens: Container[str]) -> ReasoningFormat | None:
    """Some templates leave reasoning to the model, whose vocabulary then tells."""
    if is_harmony(template):
        return HARMONY_REASONING
    named = (known for known in REASONING_FORMATS if known.open in template or known.close in template)
    return next(chain(named, (known for known in REASONING_FORMATS if known.close in added_tokens)), None)


def call_id(source: str) -> str:
    """Nine letters and digits."""
    return hashlib.blake2b(source.encode(errors="replace")).hexdigest()[:9]
