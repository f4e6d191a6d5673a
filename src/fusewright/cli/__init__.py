"""The `fusewright` command."""

import argparse
import logging
import os
import sys
import warnings
from collections.abc import Sequence
from typing import Any, NoReturn

import fusewright
from fusewright.cli import bench, check, generate
from fusewright.cli.errors import USER_ERRORS, report


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message} (see {self.prog} --help)\n")


def build_parser() -> Parser:
    parser = Parser(prog="fusewright", description=fusewright.__doc__)
    parser.add_argument("--version", action="version", version=f"fusewright {fusewright.__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in (generate, check, bench):
        module.add_commands(commands)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    args = build_parser().parse_args(argv)
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):  # a character that the console cannot encode must not crash
            stream.reconfigure(errors="replace")
    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            return args.run(args)
    except KeyboardInterrupt:
        print(file=sys.stderr)
        return 130
    except BrokenPipeError:  # the reader, such as `head`, closed the pipe
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except USER_ERRORS as error:
        report(error)
        return 1


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    report(message, "warning")
