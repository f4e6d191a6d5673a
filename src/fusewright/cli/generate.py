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
from fusewright.cli.selection import add_device_argument
from fusewright.ops.quantized_linear.weight import BITS

_NUMERIC_OPTIONS = {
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
        add_device_argument(parser)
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
        for name, (kind, help_text) in _NUMERIC_OPTIONS.items():
            options.add_argument(
                f"--{name.replace('_', '-')}", type=kind, metavar="N" if kind is int else "X", help=help_text
            )
        options.add_argument(
            "--stop", action="append", metavar="TEXT", help="end before this text; may be repeated"
        )
        options.add_argument("--ignore-eos", action="store_true", help="go on past end tokens")
    generate.add_argument("prompt", metavar="PROMPT", help="the text, or - to read it from standard input")
    generate.add_argument("--raw", action="store_true", help="continue the prompt without the chat template")


def _generate(args: argparse.Namespace) -> int:
    text = _read_input() if args.prompt == "-" else args.prompt
    if not (text if args.raw else text.strip()):
        raise ValueError("the prompt is empty")
    if args.raw and args.system:
        raise ValueError("--system needs the chat template, which --raw turns off")
    llm, options = _load_model(args)
    if not args.raw and not args.system and not llm.tokenizer.chat_template:
        report("this model has no chat template, so the prompt is continued as it stands", "note")
        args.raw = True
    _print_stream(
        llm,
        llm.stream(text, **options) if args.raw else llm.chat(args.system).stream(text, **options),
    )
    return 0


def _chat(args: argparse.Namespace) -> int:
    llm, options = _load_model(args)
    if not llm.tokenizer.chat_template:
        raise ValueError("this model has no chat template; use `fusewright generate --raw`")
    chat, failed = llm.chat(args.system), False
    while True:
        if sys.stdin.isatty():
            print("> ", end="", file=sys.stderr, flush=True)
        line = sys.stdin.readline()
        message = line.removeprefix("\N{BYTE ORDER MARK}").strip()
        if not line or message == "/exit":
            return int(failed and not sys.stdin.isatty())
        try:
            if message == "/reset":
                chat = llm.chat(args.system)
            elif message:
                _print_stream(llm, chat.stream(message, **options))
        except KeyboardInterrupt:
            report("that turn was dropped", "note")
        except BrokenPipeError:
            raise
        except USER_ERRORS as error:
            report(error)
            failed = True


def _load_model(args: argparse.Namespace) -> tuple[Any, dict[str, Any]]:
    from fusewright.llm.api.options import resolve

    options = {name: getattr(args, name) for name in (*_NUMERIC_OPTIONS, "stop", "ignore_eos")}
    resolve(options, {"do_sample": True})  # validate before the download
    if sys.stderr.isatty():
        print(f"Loading {args.model}", file=sys.stderr)
    llm = fusewright.load(
        args.model,
        device=args.device,
        dtype=args.dtype,
        quantize=args.quantize,
        max_context=args.max_context,
        tokenizer=args.tokenizer,
    )
    if llm.tokenizer is None:
        raise ValueError(f"{args.model} has no tokenizer; name one with --tokenizer")
    return llm, options


def _print_stream(llm: Any, stream: Any) -> None:
    start = time.perf_counter()
    with stream:
        with Console(stderr=True).status("Reading the prompt (a first run also compiles the kernels)"):
            first_piece = next(stream, "")
        first_token_time, first_count = time.perf_counter(), len(stream.token_ids)
        try:
            print(first_piece, end="", flush=True)
            for piece in stream:
                print(piece, end="", flush=True)
        finally:
            elapsed = time.perf_counter() - first_token_time
            print(flush=True)
    count = len(stream.token_ids)
    speed = f", then {(count - first_count) / elapsed:,.1f} tokens/s" if count > first_count else ""
    truncated = ", cut off at the limit" if stream.completion.finish_reason == "length" else ""
    path = f"{llm.backend} path on {llm.device}"
    print(
        f"[{count} tokens{truncated}; first after {first_token_time - start:.2f} s{speed}; {path}]",
        file=sys.stderr,
    )


def _read_input() -> str:
    """Standard input as UTF-8 or UTF-16 text, allowing a byte-order mark and any line ending."""
    content = sys.stdin.buffer.read()
    is_utf16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        return io.TextIOWrapper(io.BytesIO(content), "utf-16" if is_utf16 else "utf-8-sig").read()
    except UnicodeDecodeError as error:
        raise ValueError(f"standard input is not UTF-8 (at byte {error.start}); save it as UTF-8") from None
