"""The `fusewright` command."""

import argparse
import importlib
import logging
import os
import sys
import warnings
from collections.abc import Sequence
from typing import Any

from fusewright.cli.parser import build_parser

__all__ = ["build_parser", "main"]


def main(argv: Sequence[str] | None = None) -> int:
    args = build_parser().parse_args(argv)
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):  # a character that the console cannot encode must not crash
            stream.reconfigure(errors="replace")
    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    try:
        return _run(args)
    except KeyboardInterrupt:
        print(file=sys.stderr)
        return 130


def _run(args: argparse.Namespace) -> int:
    """PyTorch is imported from here on, so that `--help` and a mistyped flag need not wait for it."""
    from fusewright.cli.errors import USER_ERRORS, report

    def show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
        report(message, "warning")

    module, function = args.run
    command = getattr(importlib.import_module(f"fusewright.cli.{module}"), function)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = show_warning
            return command(args)
    except BrokenPipeError:  # the reader, such as `head`, closed the pipe
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except USER_ERRORS as error:
        report(error)
        return 1
