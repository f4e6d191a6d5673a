"""Rewrites the parts of the manual that come from the code: `python docs/generate.py`.

Each lies between `<!-- generated: NAME -->` and `<!-- end -->`, and NAME is a function here.
"""

import argparse
import inspect
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import fusewright as fw
import fusewright.server
from fusewright.cli import build_parser
from fusewright.llm.models.registry import FAMILIES

REGION = re.compile(r"(<!-- generated: (\w+) -->\n).*?(<!-- end -->)", re.S)
# Only the library makes these, so their constructors are not shown.
RETURNED = ("LLM", "Chat", "Stream", "QuantizedWeight", "Plan", "Tape", "Tensor", "NoAdapterError")


def renew(page: str) -> str:
    return REGION.sub(lambda found: f"{found[1]}\n{globals()[found[2]]()}\n\n{found[3]}", page)


def table(headings: Iterable[str], rows: Iterable[Iterable[str]]) -> str:
    head, *lines = (f"| {' | '.join(c.replace('|', r'&#124;') for c in row)} |" for row in (headings, *rows))
    return "\n".join([head, "|---" * (head.count("|") - 1) + "|", *lines])


def families() -> str:
    rows = [
        (
            family.title,
            f"`{family.model_type}`",
            ", ".join(f"`{kind}`" for kind in family.multimodal),
            f"`{family.gguf.architecture}`",
            family.run_on or "random weights only",
        )
        for family in FAMILIES.values()
    ]
    return table(("family", "`model_type`", "multimodal `model_type`", "GGUF", "has run on"), rows)


def commands() -> str:
    [choice] = [
        action for action in build_parser()._actions if isinstance(action, argparse._SubParsersAction)
    ]
    first_use: dict[tuple[str, str], str] = {}  # so that a flag that commands share is described once
    blocks = []
    for entry in choice._choices_actions:
        name, rows, shared = entry.dest, [], dict[str, list[str]]()
        for action in choice.choices[name]._actions[1:]:  # after --help
            row = _spelling(action), action.help or ""
            if (first := first_use.setdefault(row, name)) == name:
                rows.append(row)
            else:
                shared.setdefault(first, []).append(f"`{(action.option_strings or [action.metavar])[0]}`")
        blocks += [f"## `{name}`", _sentence(entry.help or "")]
        blocks += [f"As in [`{first}`](#{first}): {', '.join(flags)}." for first, flags in shared.items()]
        blocks += [table(("argument", "meaning"), rows)] if rows else []
    return "\n\n".join(blocks)


def _spelling(action: argparse.Action) -> str:
    value = f"{{{','.join(action.choices)}}}" if action.choices else action.metavar or action.dest.upper()
    if not action.option_strings:
        return f"`{value}`"
    return f"`{', '.join(action.option_strings)}{'' if action.nargs == 0 else f' {value}'}`"


def _sentence(text: str) -> str:
    return f"{text[0].upper()}{text[1:]}."


def api() -> str:
    generation = ["load", "LLM", "Chat", "Stream", "Completion"]
    training = ["patch", "unpatch", "PatchReport", "capture"]
    rest = [
        n for n in fw.__all__ if n not in (*generation, *training) and not inspect.ismodule(getattr(fw, n))
    ]
    sections = {
        "Generation": [(fw, generation)],
        "Serving": [(fusewright.server, fusewright.server.__all__)],
        "Training": [(fw, training), (fw.optim, fw.optim.__all__)],
        "Modules": [(fw.nn, [name for name in fw.nn.__all__ if name not in rest])],
        "Ops": [(fw, sorted(rest, key=str.lower))],
        "Testing": [(fw.testing, fw.testing.__all__)],
        "WebGPU": [(fw.webgpu, fw.webgpu.__all__)],
    }
    blocks = []
    for title, parts in sections.items():
        entries = [line for module, names in parts for name in names for line in _entries(module, name)]
        blocks += [f"## {title}", "\n".join(entries)]
    return "\n\n".join(blocks)


def _entries(module: Any, name: str) -> Iterator[str]:
    """A function, or a class and then its members."""
    value = getattr(module, name)
    path = re.sub(
        r"^fusewright(?!\.server)", "fw", f"{module.__name__}.{name}"
    )  # `server` needs its own import
    yield f"- `{path}{_parameters(value)}`  \n  {_summary(value)}"
    if inspect.isclass(value):
        ours = [base for base in value.__mro__ if base.__module__.startswith("fusewright")]
        for member in dict.fromkeys(member for base in ours for member in vars(base)):
            found = getattr(value, member, None)
            is_code = inspect.isroutine(found) or isinstance(found, property)
            if is_code and not member.startswith("_") and found.__doc__ and "Low level" not in found.__doc__:
                yield f"  - `.{member}{_parameters(found)}`  \n    {_summary(found)}"


def _parameters(value: Any) -> str:
    """Without annotations. Nothing for a property."""
    if not callable(value) or value.__name__ in RETURNED:
        return ""
    kept = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(value).parameters.values()
        if parameter.name != "self"
    ]
    return str(inspect.Signature(kept))


def _summary(value: Any) -> str:
    return " ".join(inspect.cleandoc(value.__doc__).partition("\n\n")[0].split())


if __name__ == "__main__":
    for file in Path(__file__).parent.rglob("*.md"):
        file.write_text(renew(file.read_text("utf-8")), "utf-8")
