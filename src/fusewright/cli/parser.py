"""Every command's arguments. This imports only the standard library, so that `--help` is instant.

A command's `run` names the module under `fusewright.cli`, and the function in it, that carries it out.
"""

import argparse
from pathlib import Path
from typing import Any, NoReturn

import fusewright

DTYPE_ALIASES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}
QUANTIZATIONS = ("int8", "int4", "fp8")
NUMERIC_OPTIONS = {
    "max_new_tokens": (int, "the most tokens to generate"),
    "temperature": (float, "divides the logits before sampling; 0 is greedy"),
    "top_k": (int, "sample from the likeliest K tokens; 0 or -1 is off"),
    "top_p": (float, "sample from the likeliest tokens that add up to P"),
    "min_p": (float, "leave out tokens less than P times as likely as the best"),
    "repetition_penalty": (float, "above 1, makes tokens of the prompt and the answer less likely; 1 is off"),
    "presence_penalty": (float, "taken from the logit of a token that the answer has used; -2 to 2"),
    "frequency_penalty": (
        float,
        "taken from a token's logit for each time that the answer has used it; -2 to 2",
    ),
    "seed": (int, "the same seed gives the same text"),
}
_OTHER_FLAGS = {"max_new_tokens": ("-n", "--max-tokens")}


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message} (see {self.prog} --help)\n")


class _StoreDtype(argparse.Action):
    def __call__(self, parser: Any, namespace: Any, value: Any, option_string: str | None = None) -> None:
        setattr(namespace, self.dest, DTYPE_ALIASES.get(value, value))


def build_parser() -> Parser:
    parser = Parser(prog="fusewright", description=fusewright.__doc__)
    parser.add_argument("--version", action="version", version=f"fusewright {fusewright.__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for add_command in (_add_generate, _add_chat, _add_serve, _add_info, _add_check, _add_bench):
        add_command(commands)
    return parser


def _add_generate(commands: Any) -> None:
    parser = commands.add_parser("generate", help="stream the answer to one prompt")
    parser.set_defaults(run=("generate", "generate"))
    _add_loading_arguments(parser)
    _add_generation_arguments(parser)
    help_text = "the text, which follows any that is piped in; - reads it from standard input"
    # With nargs="?", argparse would give up on PROMPT at the first flag after MODEL.
    parser.add_argument("prompt", metavar="[PROMPT]", help=help_text).required = False
    parser.add_argument("--raw", action="store_true", help="continue the prompt without the chat template")


def _add_chat(commands: Any) -> None:
    parser = commands.add_parser("chat", help="hold a conversation; /help lists its commands")
    parser.set_defaults(run=("generate", "chat"))
    _add_loading_arguments(parser)
    _add_generation_arguments(parser)


def _add_serve(commands: Any) -> None:
    parser = commands.add_parser("serve", help="answer OpenAI's and Anthropic's clients over HTTP")
    parser.set_defaults(run=("serve", "serve"))
    _add_loading_arguments(parser)
    add = parser.add_argument_group("serving").add_argument
    add("--host", default="127.0.0.1", help="the address to listen on; only this machine's by default")
    add("--port", type=int, default=8000, metavar="N", help="the port, 8000 by default; 0 takes a free one")
    add("--api-key", metavar="KEY", help="the key that clients must send; FUSEWRIGHT_API_KEY by default")
    add("--served-model-name", metavar="NAME", help="what clients call the model; MODEL by default")
    help_text = "let web pages of this origin, such as http://localhost:3000, call; may be repeated"
    add("--allow-origin", action="append", default=[], metavar="ORIGIN", help=help_text)
    add("--max-batch", type=int, metavar="N", help="the most requests that decode together; 256 by default")
    add("--max-queue", type=int, metavar="N", help="the most requests that wait for a place; 1024 by default")
    add("--no-prefix-caching", action="store_true", help="never reuse another request's KV cache")
    add("--replicas", type=int, metavar="N", help="run N engines, one on each GPU, with Ray Serve")


def _add_info(commands: Any) -> None:
    parser = commands.add_parser("info", help="versions, devices, and which path would run")
    parser.set_defaults(run=("check", "info"))
    _add_device_argument(parser)


def _add_check(commands: Any) -> None:
    parser = commands.add_parser("check", help="compare every kernel with float64 on this machine")
    parser.set_defaults(run=("check", "check"))
    _add_selection_arguments(parser)


def _add_bench(commands: Any) -> None:
    parser = commands.add_parser("bench", help="time the kernels and the generator beside their rivals")
    parser.set_defaults(run=("bench", "bench"))
    _add_selection_arguments(parser)
    add, output_format = parser.add_argument, parser.add_mutually_exclusive_group()
    output_format.add_argument(
        "--json", action="store_true", help="print one JSON document in place of the table"
    )
    help_text = "print a Markdown page in place of the table"
    output_format.add_argument("--markdown", action="store_true", help=help_text)
    help_text = "also draw a chart, as .png, .svg or .pdf; bench.png by default"
    add("--plot", type=Path, nargs="?", const=Path("bench.png"), metavar="FILE", help=help_text)
    help_text = "show the results that --json printed or --save kept, and measure nothing; may be repeated"
    add("--from", dest="stored", type=Path, action="append", metavar="FILE", help=help_text)
    help_text = "with --from and --plot, draw only the main results of generation beside vLLM and llama.cpp"
    add("--headline", action="store_true", help=help_text)
    help_text = "with --from, show only results whose `name: case` fits, with * for any text; may be repeated"
    add("--case", dest="cases", action="append", metavar="PATTERN", help=help_text)
    help_text = (
        "time each part of each NAME in a fresh process, and keep the results in this JSON Lines file."
        " Parts that it already has for this commit are skipped; FUSEWRIGHT_COMMIT names it where git cannot"
    )
    add("--save", type=Path, metavar="FILE", help=help_text)
    add("--all", action="store_true", help="with --save, run the whole benchmark, on WebGPU too")
    add("--force", action="store_true", help="with --save, skip no part that is already stored")
    help_text = (
        "time only our own code. Otherwise the installed rivals run too; FUSEWRIGHT_VLLM_PYTHON may name an"
        " interpreter that has vLLM, and FUSEWRIGHT_LLAMA_BATCHED_BENCH llama.cpp's llama-batched-bench"
    )
    add("--no-rivals", dest="baselines", action="store_false", help=help_text)
    add("--tokenizer", metavar="SOURCE", help="for serve: a Hub name or folder, in place of Qwen2.5's")
    help_text = "for speculation: a Hub name or folder, in place of SmolLM2-1.7B-Instruct"
    add("--model", metavar="SOURCE", help=help_text)
    add("--draft", metavar="SOURCE", help="for speculation: a smaller model with the same vocabulary")


def _add_device_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", default="auto", help="where to run: auto, cpu, cuda, cuda:N or webgpu")


def _add_selection_arguments(parser: argparse.ArgumentParser) -> None:
    _add_device_argument(parser)
    help_text = "such as decode, attention or swiglu; all by default. An unknown name lists the choices"
    parser.add_argument("names", nargs="*", metavar="NAME", help=help_text)
    help_text = (
        "your own sizes for one NAME, such as 1,1536,8960. A wrong number of them lists their meanings"
    )
    parser.add_argument("--shape", help=help_text)
    help_text = "by default check tries all three, and bench takes bfloat16 on CUDA and float32 on a CPU"
    choices = (*DTYPE_ALIASES.values(), *DTYPE_ALIASES)
    parser.add_argument("--dtype", action=_StoreDtype, choices=choices, help=help_text)


def loading_options(args: argparse.Namespace) -> dict[str, Any]:
    """The arguments of `load` that the flags below give."""
    names = ("revision", "adapter", "device", "dtype", "quantize", "max_context", "cache_gib", "tokenizer")
    speculation = {"speculate": None if args.speculate == "none" else args.speculate, "draft": args.draft}
    return {name: getattr(args, name) for name in names} | speculation


def _add_loading_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a Hub name, owner/repository:Q4_K_M, a folder or a GGUF file")
    add("--revision", help="a branch, tag or commit of the Hub repository")
    add("--adapter", metavar="SOURCE", help="a Hub name or folder of a PEFT LoRA adapter, to merge")
    _add_device_argument(parser)
    add("--dtype", action=_StoreDtype, default="auto", help="auto, bf16, fp16 or fp32, or their full names")
    add("--quantize", choices=QUANTIZATIONS, help="quantise the weights while loading")
    add("--max-context", type=int, metavar="N", help="the most tokens of prompt and answer")
    add("--cache-gib", type=float, metavar="X", help="the most memory for the KV cache")
    add("--tokenizer", metavar="SOURCE", help="a Hub name or folder, in place of the model's")
    help_text = "draft from the text so far, or with the MTP head; auto, the default, does both where it can"
    add("--speculate", choices=("auto", "lookup", "mtp", "none"), default="auto", help=help_text)
    add("--draft", metavar="SOURCE", help="a smaller model with the same vocabulary, to draft tokens")


def _add_generation_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("generation (what is not given follows the checkpoint)").add_argument
    add("--system", metavar="TEXT", help="a system message")
    add("--no-think", action="store_true", help="have a reasoning model answer without thinking first")
    for name, (kind, help_text) in NUMERIC_OPTIONS.items():
        flags = (f"--{name.replace('_', '-')}", *_OTHER_FLAGS.get(name, ()))
        add(*flags, type=kind, metavar="N" if kind is int else "X", help=help_text)
    add("--stop", action="append", metavar="TEXT", help="end before this text; may be repeated")
    add("--ignore-eos", action="store_true", help="go on past end tokens")
    help_text = "read a special token that a message spells as a control token, not as text"
    add("--allow-special-tokens", action="store_true", help=help_text)
