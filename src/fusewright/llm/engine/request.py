"""One prompt on its way to a completion."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol

from fusewright.llm.engine.pages import PageTable
from fusewright.llm.engine.prefix_cache import PrefixCache

FinishReason = Literal["stop", "length", "abort", "error"]

MAX_TOP_LOGPROBS = 20
INVALID_TOKEN = -1  # what a runner samples from logits with NaN or +inf


@dataclass(frozen=True)
class SamplingParams:
    """Checked, with a neutral value for each one that is off.

    The bias is added first. Then come the repetition penalty, the other two penalties and the filters.
    """

    temperature: float = 0.0  # 0 is greedy
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0  # over the prompt and the output
    presence_penalty: float = 0.0  # over the output alone, as is the next
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    logprobs: int | None = None  # how many alternatives to report beside the sampled token's
    seed: int = 0  # below 2⁵⁶. A draw depends on it and on the position, and on nothing else in the batch.
    stop_token_ids: frozenset[int] = frozenset()

    @property
    def adjusts_logits(self) -> bool:
        penalized = self.repetition_penalty != 1 or self.presence_penalty or self.frequency_penalty
        return bool(penalized or self.logit_bias)


class Logprobs(NamedTuple):
    """Of one sampled token, from the model's own logits."""

    sampled: float
    top: dict[int, float]  # the likeliest first


class Probe(NamedTuple):
    """Turns a request into a teacher-forced pass over its prompt, which the runner records in `out`."""

    kind: Literal["logits", "logprobs"]  # per position: all logits, or the next token's log-probability
    out: Any  # a host tensor with one row for each position to run
    num_prefill: int  # later positions take the decode step


class Grammar(Protocol):
    """Constrains one request's output. An exception from it ends that request alone."""

    @property
    def is_complete(self) -> bool: ...

    def accept(self, token: int) -> None: ...

    def fork(self) -> "Grammar":
        """A copy, for tokens that may not come."""

    def mask(self) -> bytes | bytearray | memoryview | None:
        """Little-endian 32-bit words, in which bit t is set if token t may come next. None if any may."""


class Request:
    """The engine's thread writes it. Other threads may read `finish_reason`, and after that the output."""

    def __init__(
        self,
        prompt: list[int],
        max_new_tokens: int,
        params: SamplingParams,
        *,
        stop_checker: Callable[[int], bool] | None = None,
        probe: Probe | None = None,
    ) -> None:
        self.tokens = list(prompt)  # the prompt, and then the output as it arrives
        self.prompt_length = len(prompt)
        self.params, self.stop_checker, self.probe = params, stop_checker, probe
        self.grammar: Grammar | None = None
        self.message_ends: Sequence[int] = ()  # in the prompt, where later prompts are likely to branch off
        self.branch_points: Sequence[int] = ()  # where the prompts that came with it do
        self.logprobs: list[Logprobs] = []
        self.error: BaseException | None = None

        # The last token is only sampled, and never fed to the model.
        self.max_computed = len(prompt) + max_new_tokens - 1 if probe is None else len(probe.out)
        has_work = max_new_tokens if probe is None else self.max_computed
        self.finish_reason: FinishReason | None = None if has_work else "length"
        # Positions that are cached once the submitted steps have run. It runs ahead of `tokens`.
        self.num_computed = 0
        self.num_cached: int | None = None  # of the prompt, found in a cache when it was first scheduled
        self.is_long, self.prefill_end, self.decode_end = False, 0, 0  # see `plan`

        self.pages = PageTable()
        self.keeps_pages = False  # for the next turn of a chat
        self.prefix_cache: PrefixCache | None = None
        self.weights_version = b""  # KV computed with other weights is never reused
        self.runner_state: Any = None  # dropped when the request ends or is preempted
        self._masks: list[bytes | None] = []  # for the tokens that are being sampled

        self.drafts: list[int] = []  # that the step under way verifies
        self.drafted_positions: list[int] = []  # of the drafts that were accepted
        self.draft_state: Any = None  # dropped when the request ends

    @property
    def output_tokens(self) -> list[int]:
        return self.tokens[self.prompt_length :]

    @property
    def num_steps(self) -> int:
        """The passes of the model that gave the output. Each gives its accepted drafts and one more."""
        last = len(self.tokens) - 1
        return len(self.tokens) - self.prompt_length - sum(at < last for at in self.drafted_positions)

    def plan(self, short_context: int) -> None:
        """At each admission. The latest token is left to a decode step, so prefill needs no logits.

        Past `short_context` tokens LongRoPE has other frequencies at every position. So a request that is not
        yet that long decodes only up to there, and is then recomputed.
        """
        self.is_long = len(self.tokens) > short_context
        self.prefill_end = len(self.tokens) - 1 if self.probe is None else self.probe.num_prefill
        self.decode_end = self.max_computed if self.is_long else min(self.max_computed, short_context)

    def next_masks(self) -> list[bytes | None]:
        """Once every token so far has been appended: for the next, and after each draft that is allowed."""
        assert self.grammar is not None
        grammar, self._masks = self.grammar.fork() if self.drafts else self.grammar, []
        for draft in (*self.drafts, None):
            mask = grammar.mask()
            self._masks.append(None if mask is None else bytes(mask))
            if draft is None or not _allows(self._masks[-1], draft):
                break
            grammar.accept(draft)
            if grammar.is_complete:
                break
        return self._masks

    def append(self, token: int, logprobs: Logprobs | None) -> FinishReason | None:
        """Returns why the request should end, if it should."""
        if token == INVALID_TOKEN:
            raise non_finite_logits(len(self.tokens) - 1)
        if self._masks and not _allows(self._masks.pop(0), token):
            raise ValueError(
                f"at position {len(self.tokens)} the grammar allows no token with a probability above zero"
            )
        if logprobs is not None:
            self.logprobs.append(logprobs)
        self.tokens.append(token)
        if token in self.params.stop_token_ids or (
            self.stop_checker is not None and self.stop_checker(token)
        ):
            return "stop"
        if self.grammar is not None:
            self.grammar.accept(token)
            if self.grammar.is_complete:
                return "stop"
        return "length" if len(self.tokens) > self.max_computed else None


def _allows(mask: bytes | None, token: int) -> bool:
    return mask is None or bool(mask[token // 8] >> token % 8 & 1)


def non_finite_logits(position: int) -> FloatingPointError:
    return FloatingPointError(
        f"the logits at position {position} hold NaN or infinity. Likely causes are a NaN in the weights, as"
        " after a diverged training run, or overflow in float16, which dtype='bfloat16' avoids"
    )
