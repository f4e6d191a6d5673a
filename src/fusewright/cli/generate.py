"""`generate` and `chat`. Text goes to standard output, and everything else to standard error."""

import argparse
import sys
import time
from typing import Any

from rich.console import Console

import fusewright
from fusewright.bench.results import printable
from fusewright.cli.errors import USER_ERRORS, report
from fusewright.cli.parser import NUMERIC_OPTIONS, loading_options
from fusewright.cli.stdin import read_messages, read_prompt

_COMMANDS = {"/help": "show this", "/reset": "start over", "/exit": "end the chat, as Ctrl-D does"}
_HELP = "\n".join(
    [
        *(f"{command:<8}{effect}" for command, effect in _COMMANDS.items()),
        "Ctrl-C  drop the answer, or what you have typed",
        'Pasted lines are one message. To type several, put """ before and after them.',
    ]
)
_CONTEXT_FULL = "the conversation has filled the context; /reset starts over"


def generate(args: argparse.Namespace) -> int:
    text = read_prompt(args.prompt)
    if not (text if args.raw else text.strip()):
        raise ValueError("the prompt is empty")
    if args.raw and (args.system or args.no_think):
        flag = "--system" if args.system else "--no-think"
        raise ValueError(f"{flag} needs the chat template, which --raw turns off")
    llm, options = _load_model(args)
    if not args.raw and not args.system and not llm.tokenizer.chat_template:
        report("this model has no chat template, so the prompt is continued as it stands", "note")
        args.raw = True
    _print_stream(
        llm,
        llm.stream(text, **options) if args.raw else llm.chat(args.system).stream(text, **options),
    )
    return 0


def chat(args: argparse.Namespace) -> int:
    llm, options = _load_model(args)
    if not llm.tokenizer.chat_template:
        raise ValueError("this model has no chat template; use `fusewright generate --raw`")
    if sys.stdin.isatty():
        print("/help lists the commands.", file=sys.stderr)
    conversation, failed = llm.chat(args.system), False
    for message in read_messages(_COMMANDS):
        if message == "/exit":
            break
        if message == "/help":
            print(_HELP, file=sys.stderr)
        elif message == "/reset":
            conversation = llm.chat(args.system)
        elif message:
            failed |= not _answer(llm, conversation, message, options)
    return int(failed and not sys.stdin.isatty())


def _answer(llm: Any, conversation: Any, message: str, options: dict[str, Any]) -> bool:
    """One turn. Returns False after an error, which the chat outlives."""
    from fusewright.llm.text.prompts import PromptTooLongError

    try:
        _print_stream(llm, stream := conversation.stream(message, **options))
        if stream.completion.prompt_tokens + len(stream.token_ids) >= llm.max_context:
            report(_CONTEXT_FULL, "note")
    except KeyboardInterrupt:
        report("that turn was dropped", "note")
    except BrokenPipeError:
        raise
    except USER_ERRORS as error:
        report(error)
        if isinstance(error, PromptTooLongError) and any(m["role"] == "user" for m in conversation.messages):
            report("earlier turns count towards the context; /reset starts over", "note")
        return False
    return True


def _load_model(args: argparse.Namespace) -> tuple[Any, dict[str, Any]]:
    from fusewright.llm.api.options import resolve
    from fusewright.llm.text.formats import is_harmony

    names = (*NUMERIC_OPTIONS, "stop", "ignore_eos", "allow_special_tokens")
    options = {name: getattr(args, name) for name in names}
    resolve(options, {"do_sample": True})  # validate before the download
    if sys.stderr.isatty():
        print(f"Loading {args.model}", file=sys.stderr)
    llm = fusewright.load(args.model, **loading_options(args))
    if llm.tokenizer is None:
        raise ValueError(f"{args.model} has no tokenizer; name one with --tokenizer")
    if args.no_think:
        options["chat_template_kwargs"] = {"enable_thinking": False}
        if is_harmony(template := str(llm.tokenizer.chat_template)):
            report("this model always reasons, so --no-think asks for its lowest effort", "note")
        elif "enable_thinking" not in template:
            report(
                "--no-think does nothing: this model's chat template has no switch for thinking", "warning"
            )
    return llm, options


def _print_stream(llm: Any, stream: Any) -> None:
    start = time.perf_counter()
    with stream:
        with Console(stderr=True).status("Reading the prompt (a first run also compiles the kernels)"):
            first_piece = next(stream, "")
        first_token_time, first_count = time.perf_counter(), len(stream.token_ids)
        try:
            _print_piece(first_piece)
            for piece in stream:
                _print_piece(piece)
        finally:
            elapsed = time.perf_counter() - first_token_time
            print(flush=True)
    count = len(stream.token_ids)
    speed = f", then {(count - first_count) / elapsed:,.1f} tokens/s" if count > first_count else ""
    if (steps := stream.completion.steps) < count:
        speed += f", {count / steps:.1f} tokens a step"
    truncated = ", cut off at the limit" if stream.completion.finish_reason == "length" else ""
    path = f"{llm.backend} path on {llm.device}"
    print(
        f"[{count} tokens{truncated}; first after {first_token_time - start:.2f} s{speed}; {path}]",
        file=sys.stderr,
    )


def _print_piece(piece: str) -> None:
    """A file or a pipe gets the model's text exactly, and a terminal gets no control character."""
    print(printable(piece.replace("\r", "")) if sys.stdout.isatty() else piece, end="", flush=True)
