"""Describes the public interface as `{name: description}`, and finds incompatible changes between two.

A description is one of:

    (x, *, eps=1e-06)    a callable's signature, without annotations
    = 48                 an attribute with this value
    {"default": null}    a command-line argument
    exists               anything else

Only public names are used here, so the package's private modules are free to move.
"""

import argparse
import ast
import dataclasses
import inspect
import json
import re
from pathlib import Path

import torch
from released import examples

import fusewright as fw
from fusewright.cli import build_parser

EXISTS = "exists"
PROTOCOLS = {f"__{name}__" for name in "array bool call enter exit iter len next".split()}
POSITIONAL = ("positional-only", "positional")


def read(file):
    lines = [line for line in file.read_text("utf-8").splitlines() if not line.startswith("#")]
    return dict(line.split(": ", 1) for line in lines)


def describe_modules():
    entries = {}
    for module in (fw, fw.nn, fw.optim, fw.testing, fw.webgpu):
        for name in module.__all__:
            entries |= describe(
                f"{module.__name__.replace('fusewright', 'fw')}.{name}", getattr(module, name)
            )
    del entries["fw.LLM"], entries["fw.Stream"]  # their constructors take private types
    return entries


def describe(name, value):
    if not inspect.isclass(value):
        return {name: _signature(value) if callable(value) else EXISTS}
    entries = {name: EXISTS if issubclass(value, Exception) else _signature(value)}
    package = value.__module__.split(".")[0]
    for base in value.__mro__[:-1]:
        if base.__module__.split(".")[0] == package:
            entries |= _methods(name, value, vars(base))
        elif not base.__name__.startswith("_"):
            entries[f"{name} extends {base.__module__}.{base.__name__}"] = EXISTS
    return entries


def describe_instances(instances):
    """Properties and attributes are not told apart, so one may become the other."""
    entries = {}
    for name, instance in instances.items():
        entries |= {f"{name}().{attribute}": EXISTS for attribute in _attributes(instance)}
    return entries


def describe_values(name, instance):
    """Its methods, and its attributes with their values. Nested dataclasses are expanded."""
    entries = _methods(name, type(instance), dir(instance))
    for attribute in _attributes(instance):
        if dataclasses.is_dataclass(value := getattr(instance, attribute)):
            entries |= describe_values(f"{name}.{attribute}", value)
        else:
            entries[f"{name}.{attribute}"] = f"= {_rounded(value)!r}"
    return entries


def describe_llms():
    entries = {}
    for family in examples.MODEL_CONFIGS:
        entries |= describe_values(f"llm[{family}].config", examples.llm(family).config)
    return entries


def describe_parser(parser, command="fusewright"):
    entries, required, position = {}, [], 0
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for name, subparser in action.choices.items():
                entries |= describe_parser(subparser, f"{command} {name}")
            continue
        position += not action.option_strings
        names = action.option_strings or [f"<{position}>"]
        entries |= {f"{command} {name}": json.dumps(_argument(action), default=str) for name in names}
        if action.required and action.nargs != "*":  # older Pythons count "*" as required
            required.append(names[0])
    return {command: json.dumps({"required": required}), **entries}


def describe_environment():
    """The variables whose names are string literals somewhere in the package."""
    sources = [file.read_text("utf-8") for file in Path(fw.__file__).parent.rglob("*.py")]
    return {f"${name}": EXISTS for name in sorted(re.findall(r'"(FUSEWRIGHT_\w+)"', "".join(sources)))}


def describe_all():
    """Everything that needs no WebGPU adapter, except the generation options."""
    return {
        **describe_modules(),
        **describe_instances(examples.instances()),
        **describe_llms(),
        **describe_parser(build_parser()),
        **describe_environment(),
    }


def incompatibilities(released, current):
    """One message for each released entry that `current` lacks or has changed incompatibly."""
    return [
        f"{name}: was {old}, is {current.get(name, 'missing')}"
        for name, old in released.items()
        if name not in current or not _is_compatible(old, current[name])
    ]


def _is_compatible(old, new):
    if old[0] == new[0] == "(":
        return _is_compatible_signature(_parameters(old), _parameters(new))
    if old[0] == new[0] == "{":
        return _is_compatible_argument(json.loads(old), json.loads(new))
    return old == new


def _is_compatible_signature(old, new):
    if [name for name in new if name in old] != list(old):
        return False
    for name, (kind, default) in new.items():
        if name in old:
            old_kind, old_default = old[name]
            if kind != old_kind or old_default not in (None, default):
                return False
        elif default is None and not kind.startswith("*"):
            return False
    # A new positional parameter must not take an argument that used to go elsewhere.
    before, after = (
        [name for name, (kind, _) in p.items() if kind in (*POSITIONAL, "*")] for p in (old, new)
    )
    return after[: len(before)] == before


def _is_compatible_argument(old, new):
    if not set(new.pop("required", ())) <= set(old.pop("required", ())):
        return False
    old_choices, new_choices = old.pop("choices", None), new.pop("choices", None)
    if new_choices is not None and (old_choices is None or not set(old_choices) <= set(new_choices)):
        return False
    return old == new


def _parameters(signature):
    """`{name: (kind, default)}` in order. A default is source text, or None for a required parameter."""
    args = ast.parse(f"def f{signature}: ...").body[0].args
    positional = [(a, "positional-only") for a in args.posonlyargs] + [(a, "positional") for a in args.args]
    defaults = [None] * (len(positional) - len(args.defaults)) + args.defaults
    rows = [(arg.arg, kind, default) for (arg, kind), default in zip(positional, defaults, strict=True)]
    rows.append((args.vararg and "*", "*", None))  # a caller cannot see the name of `*args` or `**kwargs`
    rows += [
        (arg.arg, "keyword", default) for arg, default in zip(args.kwonlyargs, args.kw_defaults, strict=True)
    ]
    rows.append((args.kwarg and "**", "**", None))
    return {name: (kind, default and ast.unparse(default)) for name, kind, default in rows if name}


def _signature(function):
    signature = inspect.signature(function)
    parameters = [p.replace(annotation=p.empty) for p in signature.parameters.values()]
    text = str(signature.replace(parameters=parameters, return_annotation=signature.empty))
    return re.sub(r"<[^<>]*>", "...", text)  # a default without a literal, such as a dataclass's factory


def _methods(prefix, cls, names):
    public = sorted(name for name in names if not name.startswith("_") or name in PROTOCOLS)
    members = {name: getattr(cls, name, None) for name in public}
    return {f"{prefix}.{name}": _signature(m) for name, m in members.items() if inspect.isroutine(m)}


def _attributes(instance):
    inherited = set(dir(torch.nn.Module())) if isinstance(instance, torch.nn.Module) else set()
    if isinstance(instance, torch.optim.Optimizer):
        inherited = set(dir(torch.optim.Optimizer))
    names = [name for name in dir(instance) if not name.startswith("_") and name not in inherited]
    return [name for name in names if not inspect.isroutine(getattr(instance, name))]


def _rounded(value):
    """Floats to five digits, as RoPE frequencies may differ in the last bit between PyTorch builds."""
    if isinstance(value, tuple):
        return tuple(map(_rounded, value))
    return float(f"{value:.5g}") if isinstance(value, float) else value


def _argument(action):
    optional = {
        "type": getattr(action.type, "__name__", None),
        "nargs": action.nargs,
        "const": action.const,
        "choices": None if action.choices is None else list(action.choices),
        "repeatable": isinstance(action, argparse._AppendAction) or None,
    }
    default = None if action.default == argparse.SUPPRESS else action.default
    return {"default": default, **{key: value for key, value in optional.items() if value is not None}}
