"""What people type, paste and pipe in."""

import codecs
import contextlib
import errno
import io
import os
import select
import sys
import threading
from collections.abc import Collection, Iterator

from fusewright.cli.errors import report

_QUOTES = '"""'
_PASTE_GAP = 0.05  # seconds; nobody types the next line this soon


def read_prompt(argument: str | None) -> str:
    """Piped text, a blank line, and then the argument; or whichever of the two there is."""
    if argument == "-":
        return _read_all()
    is_piped = sys.stdin is not None and sys.stdin.readable() and not sys.stdin.isatty()
    piped = _read_pipe() if is_piped else ""
    if argument is None and not piped:
        raise ValueError("there is no prompt; give one after MODEL, or pipe one in")
    if not argument:
        return piped
    return piped.rstrip("\n") + "\n\n" + argument if piped.strip() else argument


def read_messages(commands: Collection[str]) -> Iterator[str]:
    """From a file or a pipe, one a line. At a terminal, pasted or quoted lines stay together."""
    if not sys.stdin.isatty():
        yield from (line.removeprefix("\N{BYTE ORDER MARK}").strip() for line in sys.stdin)
        return
    with contextlib.suppress(ImportError):  # line editing, which Windows does by itself
        import readline

        readline.parse_and_bind("set enable-bracketed-paste on")
    while True:
        try:
            messages = _read_typed(commands)
        except EOFError:
            print(file=sys.stderr)
            return
        except KeyboardInterrupt:
            print("\n(/exit or Ctrl-D ends the chat)", file=sys.stderr)
            continue
        yield from messages


def _read_typed(commands: Collection[str]) -> list[str]:
    """A message, and the command that was typed ahead of its answer, if one was."""
    text = _input("> ")
    if text.startswith(_QUOTES) and text.count(_QUOTES) == 1:
        text = text.removeprefix(_QUOTES)
        while not text.rstrip().endswith(_QUOTES):
            text += "\n" + _input("... ")
        return [_trim(text.rstrip().removesuffix(_QUOTES))]
    with contextlib.suppress(EOFError):
        while text.strip() not in commands and _has_pending_input():  # a paste that was not bracketed
            if (line := _input("... ")) in commands:
                return [_trim(text), line]
            text += "\n" + line
    return [_trim(text)]


def _trim(text: str) -> str:
    """Several lines keep the indentation of the first."""
    return text.lstrip("\n").rstrip() if "\n" in text.strip() else text.strip()


def _input(prompt: str) -> str:
    if sys.stdout.isatty():
        return input(prompt)
    print(prompt, end="", file=sys.stderr, flush=True)  # `input` would put it among the answers
    return input()


def _has_pending_input() -> bool:
    if sys.platform == "win32":
        import msvcrt

        return msvcrt.kbhit()
    return bool(select.select([sys.stdin], [], [], _PASTE_GAP)[0])


def _read_pipe() -> str:
    """A slow writer looks the same as a pipe that a parent left open, so a long wait is explained."""
    hint = f"waiting for standard input to end; to skip it, add < {os.devnull}"
    timer = threading.Timer(3, report, (hint, "note"))
    timer.start()
    try:
        return _read_all()
    except OSError as error:
        if error.errno != errno.EBADF:  # nohup leaves it open for writing only
            raise
        return ""
    finally:
        timer.cancel()


def _read_all() -> str:
    """Standard input as UTF-8 or UTF-16 text, allowing a byte-order mark and any line ending."""
    content = sys.stdin.buffer.read()
    is_utf16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        return io.TextIOWrapper(io.BytesIO(content), "utf-16" if is_utf16 else "utf-8-sig").read()
    except UnicodeDecodeError as error:
        raise ValueError(f"standard input is not UTF-8 (at byte {error.start}); save it as UTF-8") from None
