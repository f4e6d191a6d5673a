"""`generate` and `chat`. Text goes to standard output, and everything else to standard error."""

import argparse
import codecs
import io
import sys
import time
from typing import Any

from rich.console import Console

import fusewright
from fusewright.cli.errors import USER_ERRORS, report
from fusewright.cli.selection import add_device
from fusewright.ops.quantized_linear.weight import BITS

_NUMBERS = {
    "max_new_tokens": (int, "the most tokens to generate"),
    "temperature": (float, "0 is greedy"),
    "top_k": (int, "sample from the likeliest K tokens; 0 is off"),
    "top_p": (float, "sample from the likeliest tokens that add up to P"),
    "min_p": (float, "leave out tokens less than P times as likely as the best"),
    "repetition_penalty": (float, "1 is off"),
    "seed": (int, "the same seed gives the same text"),
}


def add_commands(commands: Any) -> None:
    generate = commands.add_parser("generate", help="stream the answer to one prompt")
    chat = commands.add_parser(
        "chat", help="hold a conversation; /reset starts over, /exit or Ctrl-D ends it"
    )
    for parser, run in ((generate, _generate), (chat, _chat)):
        parser.set_defaults(run=run)
        parser.add_argument("model", metavar="MODEL", help="a Hub name, a folder or a .gguf file")
        add_device(parser)
        parser.add_argument("--dtype", default="auto", help="auto, bfloat16, float16 or float32")
        parser.add_argument("--quantize", choices=BITS, help="quantise the weights while loading")
        parser.add_argument(
            "--max-context", type=int, metavar="N", help="the most tokens of prompt and answer"
        )
        parser.add_argument(
            "--tokenizer", metavar="SOURCE", help="a Hub name or folder, in place of the model's"
        )
        parser.add_argument("--system", metavar="TEXT", help="a system message")
        options = parser.add_argument_group("generation (what is not given follows the checkpoint)")
        for name, (kind, meaning) in _NUMBERS.items():
            options.add_argument(
                f"--{name.replace('_', '-')}", type=kind, metavar="N" if kind is int else "X", help=meaning
            )
        options.add_argument(
            "--stop", action="append", metavar="TEXT", help="end before this text; may be repeated"
        )
        options.add_argument("--ignore-eos", action="store_true", help="go on past end tokens")
    generate.add_argument("prompt", metavar="PROMPT", help="the text, or - to read it from standard input")
    generate.add_argument("--raw", action="store_true", help="continue the prompt without the chat template")


def _generate(arguments: argparse.Namespace) -> int:
    text = _read_input() if arguments.prompt == "-" else arguments.prompt
    if not (text if arguments.raw else text.strip()):
        raise ValueError("the prompt is empty")
    if arguments.raw and arguments.system:
        raise ValueError("--system needs the chat template, which --raw turns off")
    llm, options = _prepare(arguments)
    if not arguments.raw and not arguments.system and not llm.tokenizer.chat_template:
        report("this model has no chat template, so the prompt is continued as it stands", "note")
        arguments.raw = True
    _show(
        llm,
        llm.stream(text, **options) if arguments.raw else llm.chat(arguments.system).stream(text, **options),
    )
    return 0


def _chat(arguments: argparse.Namespace) -> int:
    llm, options = _prepare(arguments)
    if not llm.tokenizer.chat_template:
        raise ValueError("this model has no chat template; use `fusewright generate --raw`")
    chat, failed = llm.chat(arguments.system), False
    while True:
        if sys.stdin.isatty():
            print("> ", end="", file=sys.stderr, flush=True)
        line = sys.stdin.readline()
        message = line.removeprefix("\N{BYTE ORDER MARK}").strip()
        if not line or message == "/exit":
            return int(failed and not sys.stdin.isatty())
        try:
            if message == "/reset":
                chat = llm.chat(arguments.system)
            elif message:
                _show(llm, chat.stream(message, **options))
        except KeyboardInterrupt:
            report("that turn was dropped", "note")
        except BrokenPipeError:
            raise
        except USER_ERRORS as error:
            report(error)
            failed = True


def _prepare(arguments: argparse.Namespace) -> tuple[Any, dict[str, Any]]:
    from fusewright.llm.options import resolve

    options = {name: getattr(arguments, name) for name in (*_NUMBERS, "stop", "ignore_eos")}
    resolve(options, {"do_sample": True})  # a bad value should not have to wait for a download
    if sys.stderr.isatty():
        print(f"Loading {arguments.model}", file=sys.stderr)
    llm = fusewright.load(
        arguments.model,
        device=arguments.device,
        dtype=arguments.dtype,
        quantize=arguments.quantize,
        max_context=arguments.max_context,
        tokenizer=arguments.tokenizer,
    )
    if llm.tokenizer is None:
        raise ValueError(f"{arguments.model} has no tokenizer; name one with --tokenizer")
    return llm, options


def _show(llm: Any, stream: Any) -> None:
    start = time.perf_counter()
    with stream:
        with Console(stderr=True).status("Reading the prompt (a first run also compiles the kernels)"):
            opening = next(stream, "")
        first, early = time.perf_counter(), len(stream.token_ids)
        try:
            print(opening, end="", flush=True)
            for piece in stream:
                print(piece, end="", flush=True)
        finally:
            elapsed = time.perf_counter() - first
            print(flush=True)
    count = len(stream.token_ids)
    speed = f", then {(count - early) / elapsed:,.1f} tokens/s" if count > early else ""
    cut = ", cut off at the limit" if stream.completion.finish_reason == "length" else ""
    path = f"{llm.backend} path on {llm.device}"
    print(f"[{count} tokens{cut}; first after {first - start:.2f} s{speed}; {path}]", file=sys.stderr)


def _read_input() -> str:
    """Standard input as editors save it: with or without a byte-order mark, with any line ending."""
    content = sys.stdin.buffer.read()
    wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        return io.TextIOWrapper(io.BytesIO(content), "utf-16" if wide else "utf-8-sig").read()
    except UnicodeDecodeError as error:
        raise ValueError(f"standard input is not UTF-8 (at byte {error.start}); save it as UTF-8") from None
