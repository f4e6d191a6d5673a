"""The requests of `bench serve`, and timing them against any OpenAI-compatible server."""

import contextlib
import random
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from fusewright.bench.calls import CALLS, median
from fusewright.bench.results import Mismatch
from fusewright.bench.serve_client import Client, Streamed

GREEDY: dict[str, Any] = {"temperature": 0, "ignore_eos": True}
_WORDS = "the of and water river stone light north small green house road"

# Too long to be finished, so that every answer has the same number of tokens.
_RECORD = {
    "name": {"type": "string"},
    "kind": {"enum": ["river", "lake", "sea"]},
    "depth": {"type": "integer", "minimum": 0, "maximum": 9999},
    "is_frozen": {"type": "boolean"},
}
SCHEMA = {
    "type": "array",
    "minItems": 100,
    "items": {
        "type": "object",
        "properties": _RECORD,
        "required": list(_RECORD),
        "additionalProperties": False,
    },
}

Messages = list[dict[str, str]]
Rounds = list[list[Messages]]  # the prompts of a round are sent at once, and the first round is a warm-up


class Timing(NamedTuple):
    case: str
    unit: str
    value: float
    note: str = ""
    text: str | None = None  # the last answer, if it was alone in its batch


class Traffic:
    """The prompts are drawn once, so that each server gets the same. `divisor` shrinks them for a CPU."""

    def __init__(self, tokenizer: Any, divisor: int) -> None:
        self.tokenizer, self.divisor, self._random = tokenizer, divisor, random.Random(0)
        single_tokens = [f" {word}" for word in _WORDS.split() if len(tokenizer.tokenize(f" {word}")) == 1]
        self._vocabulary = single_tokens or ["a", "b"]
        empty = [{"role": "user", "content": ""}]
        self._template_tokens = len(
            tokenizer.apply_chat_template(empty, add_generation_prompt=True, return_dict=False)
        )
        self.new_tokens, self._prefix_tokens = 256 // divisor, 4096 // divisor
        prefix = {"role": "system", "content": self._words(4096)}
        self._short = [self._prompt(32) for _ in range(10)]
        self._cached = [[prefix, *self._prompt(64)] for _ in range(10)]
        self.streams = {"64 clients": self._rounds(64 // divisor), "one stream": self._rounds(1)}
        self._constrained = self._rounds(1)

    def first_answer(self, port: int) -> None:
        self._send(port, [self.streams["one stream"][0]], 1, GREEDY)

    def time(self, port: int) -> Iterator[Timing]:
        yield self._first_token(port, "short prompt", self._short, 0)
        yield self._first_token(port, "4,096 cached tokens", self._cached, self._prefix_tokens)
        for case, rounds in self.streams.items():
            rate, answers = self._served_rate(port, rounds, GREEDY)
            note = f"first tokens within {1e3 * max(a.first_token_seconds for a in answers):,.0f} ms"
            yield Timing(case, "tokens/s", rate, note, answers[0].text if len(answers) == 1 else None)
        yield self._schema(port)

    def rate(self, rounds: Rounds, seconds: Sequence[float]) -> float:
        return len(rounds[0]) * self.new_tokens / median(seconds)

    def _first_token(self, port: int, case: str, prompts: list[Messages], cached: int) -> Timing:
        _, rounds = self._send(port, [[prompt] for prompt in prompts], 2, GREEDY)
        usage = rounds[-1][0].usage
        if (found := (usage.get("prompt_tokens_details") or {}).get("cached_tokens", 0)) < cached:
            raise Mismatch(f"only {found} tokens came from the prefix cache")
        seconds = median([answer.first_token_seconds for (answer,) in rounds])
        return Timing(
            f"first token, {case}", "ms", 1e3 * seconds, f"{usage['prompt_tokens']:,} tokens in all"
        )

    def _schema(self, port: int) -> Timing:
        """Random weights would never close a string. With this bias they do after some ten tokens."""
        [quote] = self.tokenizer.encode('"', add_special_tokens=False)
        options = GREEDY | {"temperature": 1, "top_k": 50, "seed": 0, "logit_bias": {quote: 5}}
        options["chat_template_kwargs"] = {"enable_thinking": False}  # or the schema might never start
        free, _ = self._served_rate(port, self._constrained, options)
        options["response_format"] = {
            "type": "json_schema",
            "json_schema": {"name": "waters", "schema": SCHEMA},
        }
        rate, [answer] = self._served_rate(port, self._constrained, options)
        if "".join(answer.text.split())[:3] not in ("[", "[{", '[{"'):
            raise Mismatch(f"the answer does not follow the schema: {answer.text!r:.60}")
        note = f"{rate / free:.0%} of {free:,.0f} unconstrained"
        return Timing("one stream under a JSON schema", "tokens/s", rate, note)

    def _served_rate(
        self, port: int, rounds: Rounds, options: Mapping[str, Any]
    ) -> tuple[float, list[Streamed]]:
        """Also returns the last round's answers."""
        seconds, answers = self._send(port, rounds, self.new_tokens, options)
        return self.rate(rounds, seconds), answers[-1]

    def _send(
        self, port: int, rounds: Rounds, new_tokens: int, options: Mapping[str, Any]
    ) -> tuple[list[float], list[list[Streamed]]]:
        def ask(client: Client, prompt: Messages) -> Streamed:
            return client.chat(prompt, new_tokens, options)

        with contextlib.ExitStack() as stack, ThreadPoolExecutor(len(rounds[0])) as pool:
            clients = [stack.enter_context(contextlib.closing(Client(port))) for _ in rounds[0]]
            seconds, answers = time_rounds(lambda prompts: list(pool.map(ask, clients, prompts)), rounds)
        if {answer.usage["completion_tokens"] for each in answers for answer in each} != {new_tokens}:
            raise Mismatch("a request got another number of tokens")
        return seconds, answers

    def _rounds(self, clients: int) -> Rounds:
        return [[self._prompt(128) for _ in range(clients)] for _ in range(CALLS)]

    def _prompt(self, tokens: int) -> Messages:
        """Of about that many with its template, or just the template and a word."""
        return [{"role": "user", "content": self._words(tokens - self._template_tokens)}]

    def _words(self, count: int) -> str:
        return "".join(self._random.choices(self._vocabulary, k=max(count // self.divisor, 1)))


def time_rounds(
    run: Callable[[list[Messages]], list[Any]], rounds: Rounds
) -> tuple[list[float], list[list[Any]]]:
    """Each round's seconds and answers."""
    seconds, answers = [], []
    for prompts in rounds:
        start = time.perf_counter()
        answers.append(run(prompts))
        seconds.append(time.perf_counter() - start)
    return seconds, answers
