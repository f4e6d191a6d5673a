"""`fusewright serve` through HTTP with streaming, beside the library on the same weights and prompts."""

import contextlib
import functools
import os
import random
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any
from unittest import mock

import torch
import transformers

from fusewright.bench.decode import Bench
from fusewright.bench.quantized import SMALL
from fusewright.bench.results import Job, Mismatch, Result
from fusewright.bench.serve_client import Client, Streamed, running_server
from fusewright.bench.shapes import SHAPES
from fusewright.llm import load

NAME, MODEL, TOKENIZER = "serve", "qwen2.5-1.5b", "Qwen/Qwen2.5-1.5B-Instruct"

ONE_STREAM_SHARE, BATCH_SHARE, SCHEMA_SHARE = 0.92, 0.85, 0.85
VLLM_OFFLINE = 24_666  # tokens/s in a batch of 64, as `bench batching` measured it
SHORT_MS, CACHED_MS = 10.0, 20.0
STARTUP_SECONDS = {"empty": 45.0, "warm": 15.0}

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


def jobs(dtype: torch.dtype, device: torch.device, tokenizer: str | None) -> list[Job]:
    """One job, since its cases share a server."""
    return [Job(NAME, lambda: ServeBench(dtype, device, tokenizer or TOKENIZER).run())]


class ServeBench:
    """A CPU runs a tiny model, on a 16th as many clients and tokens."""

    def __init__(self, dtype: torch.dtype, device: torch.device, tokenizer: str) -> None:
        self.tokenizer: Any = transformers.AutoTokenizer.from_pretrained(tokenizer)
        on_gpu = device.type == "cuda"
        shape, self.divisor = (SHAPES[MODEL], 1) if on_gpu else (SMALL, 16)
        shape = shape | {"vocab_size": max(shape["vocab_size"], len(self.tokenizer))}
        self.bench = Bench(MODEL, shape, dtype, device, baselines=False)
        # Or the model would choose tokens that have no text, and so cost the server nothing.
        self.bench.model.get_input_embeddings().weight.data[len(self.tokenizer) :] = 0
        self.new_tokens, self._random = 256 // self.divisor, random.Random(0)
        self.singles = [[self._prompt(128)] for _ in range(4)]
        self.batches = [[self._prompt(128) for _ in range(64 // self.divisor)] for _ in range(4)]

    def run(self) -> Iterator[Result]:
        bench = self.bench
        with (
            tempfile.TemporaryDirectory() as folder,
            mock.patch.dict(os.environ, TRITON_CACHE_DIR=f"{folder}/kernels", FUSEWRIGHT_API_KEY=""),
        ):
            bench.model.save_pretrained(folder)
            self.tokenizer.save_pretrained(folder)
            flags = [folder, "--device", str(bench.device), "--dtype", str(bench.dtype)]
            flags += ["--cache-gib", "1"]  # so that it is soon full, as in a server that has run a while
            flags += ["--speculate", "none"]  # random weights loop, which would flatter lookup
            with contextlib.ExitStack() as stack:
                for state, target in STARTUP_SECONDS.items():
                    stack.close()
                    start = time.perf_counter()
                    port = stack.enter_context(running_server(flags))
                    clients = [stack.enter_context(contextlib.closing(Client(port))) for _ in self.batches[0]]
                    self._chat(clients[0], self.singles[0][0], 1)
                    case = f"from the command to the first answer, {state} kernel cache"
                    yield self._result(case, "s", time.perf_counter() - start, target)
                _ = bench.llm  # which is checked, so that a wrong generator is not timed
                yield from self._first_token(clients[0])
                yield self._schema(clients[0])
                yield from self._beside_library(clients)

    def _first_token(self, client: Client) -> Iterator[Result]:
        short = [self._chat(client, self._prompt(32), 2) for _ in range(10)]
        prefix = {"role": "system", "content": self._words(4096)}
        cached = [self._chat(client, [prefix, *self._prompt(64)], 2) for _ in range(10)]
        if (found := cached[-1].usage["prompt_tokens_details"]["cached_tokens"]) < 4096 // self.divisor:
            raise Mismatch(f"only {found} tokens came from the prefix cache")
        for case, answers, target in [
            ("short prompt", short, SHORT_MS),
            ("4,096 cached tokens", cached, CACHED_MS),
        ]:
            seconds = statistics.median(answer.first_token_seconds for answer in answers[1:])
            note = f"{answers[-1].usage['prompt_tokens']:,} tokens in all"
            yield self._result(f"first token, {case}", "ms", 1e3 * seconds, target, note)

    def _beside_library(self, clients: Sequence[Client]) -> Iterator[Result]:
        llm = load(self.bench.model, device=self.bench.device, tokenizer=self.tokenizer)
        for case, rounds, share, floor in [
            ("64 clients", self.batches, BATCH_SHARE, VLLM_OFFLINE),
            ("one stream", self.singles, ONE_STREAM_SHARE, 0),
        ]:
            library, completions = self._rate(
                functools.partial(llm.generate_batch, max_new_tokens=self.new_tokens), rounds
            )
            rate, answers = self._served_rate(clients, rounds, {})
            if len(answers) == 1 and answers[0].text != completions[0].text:  # a batch's rounding may differ
                raise Mismatch("the server's answer is not the library's")
            slowest = 1e3 * max(answer.first_token_seconds for answer in answers)
            note = (
                f"{rate / library:.0%} of the library's {library:,.0f}; first tokens within {slowest:,.0f} ms"
            )
            yield self._result(case, "tokens/s", rate, max(share * library, floor), note)

    def _schema(self, client: Client) -> Result:
        """Random weights would never close a string. With this bias they do after some ten tokens."""
        [quote] = self.tokenizer.encode('"', add_special_tokens=False)
        options = {"temperature": 1, "top_k": 50, "seed": 0, "logit_bias": {quote: 5}}
        options["chat_template_kwargs"] = {"enable_thinking": False}  # or the schema might never start
        output = {
            "response_format": {"type": "json_schema", "json_schema": {"name": "waters", "schema": SCHEMA}}
        }
        rounds = [[self._prompt(128)] for _ in range(4)]
        free, _ = self._served_rate([client], rounds, options)
        rate, [answer] = self._served_rate([client], rounds, options | output)
        if "".join(answer.text.split())[:3] not in ("[", "[{", '[{"'):
            raise Mismatch(f"the answer does not follow the schema: {answer.text!r:.60}")
        note = f"{rate / free:.0%} of {free:,.0f} unconstrained"
        return self._result("one stream under a JSON schema", "tokens/s", rate, SCHEMA_SHARE * free, note)

    def _served_rate(
        self, clients: Sequence[Client], rounds: list[list[Messages]], options: Mapping[str, Any]
    ) -> tuple[float, list[Streamed]]:
        def ask(client: Client, prompt: Messages) -> Streamed:
            return client.chat(prompt, self.new_tokens, options)

        with ThreadPoolExecutor(len(clients)) as pool:
            rate, answers = self._rate(lambda prompts: list(pool.map(ask, clients, prompts)), rounds)
        if {answer.usage["completion_tokens"] for answer in answers} != {self.new_tokens}:
            raise Mismatch("a request got another number of tokens")
        return rate, answers

    def _rate(
        self, run: Callable[[list[Messages]], list[Any]], rounds: list[list[Messages]]
    ) -> tuple[float, list[Any]]:
        """Over whole rounds, of which the first is a warm-up. Also returns the last round's answers."""
        seconds = []
        for prompts in rounds:
            start = time.perf_counter()
            answers = run(prompts)
            seconds.append(time.perf_counter() - start)
        return len(answers) * self.new_tokens / statistics.median(seconds[1:]), answers

    def _chat(self, client: Client, prompt: Messages, new_tokens: int) -> Streamed:
        if (answer := client.chat(prompt, new_tokens, {})).usage["completion_tokens"] != new_tokens:
            raise Mismatch("a request got another number of tokens")
        return answer

    def _prompt(self, tokens: int) -> Messages:
        """Of about that many with its template, or just the template and a word."""
        return [{"role": "user", "content": self._words(tokens - self._template_tokens)}]

    def _words(self, count: int) -> str:
        return "".join(self._random.choices(self._vocabulary, k=max(count // self.divisor, 1)))

    @functools.cached_property
    def _template_tokens(self) -> int:
        empty = [{"role": "user", "content": ""}]
        return len(self.tokenizer.apply_chat_template(empty, add_generation_prompt=True, return_dict=False))

    @functools.cached_property
    def _vocabulary(self) -> list[str]:
        """Words that are one token each."""
        words = [
            f" {word}" for word in "the of and water river stone light north small green house road".split()
        ]
        return [word for word in words if len(self.tokenizer.tokenize(word)) == 1] or ["a", "b"]

    def _result(self, case: str, unit: str, ours: float, target: float, note: str = "") -> Result:
        if self.divisor > 1:
            note = "; ".join(filter(None, [note, f"a tiny model, and sizes divided by {self.divisor}"]))
        return Result(NAME, case, unit, ours, target=target if self.bench.has_targets else None, note=note)
