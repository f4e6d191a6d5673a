"""The options `tools`, `tool_choice` and `parallel_tool_calls`, checked."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from fusewright.llm.text.schemas import MAX_CHARACTERS, checked_json

MAX_TOOLS = 512
MAX_TOOLS_CHARACTERS = 1_000_000  # of them all, as JSON
NAME_CHARACTERS = r"[\w.:/-]"

_NO_ARGUMENTS = {"type": "object", "properties": {}}


class Function(NamedTuple):
    name: str
    parameters: str  # their schema as JSON
    is_strict: bool

    @property
    def schema(self) -> dict[str, Any]:
        return json.loads(self.parameters)


@dataclass(frozen=True)
class Tools:
    definitions: list[dict[str, Any]] = field(compare=False)  # all of them, in OpenAI's form
    choice: Literal["none", "auto", "required"]
    callable: tuple[Function, ...]
    parallel: bool

    @property
    def schemas(self) -> dict[str, dict[str, Any]]:
        return {tool["function"]["name"]: _schema(tool) for tool in self.definitions}

    @property
    def is_enforced(self) -> bool:
        """Whether a grammar must hold the calls to these options. Without one, decoding runs ahead."""
        is_limited = not self.parallel or len(self.callable) < len(self.definitions)
        is_strict = any(function.is_strict for function in self.callable)
        return self.choice == "required" or (self.choice == "auto" and (is_limited or is_strict))


def check_tools(tools: Any, choice: Any, parallel: bool) -> Tools | None:
    """None if there are none."""
    if not isinstance(tools, (list, tuple)):
        raise TypeError(f"tools must be a list, got {type(tools).__name__}")
    if len(tools) > MAX_TOOLS:
        raise ValueError(f"there are {len(tools):,} tools, more than the limit of {MAX_TOOLS}")
    definitions = checked_json("tools", tools, MAX_TOOLS_CHARACTERS)
    allowed = names = list(map(_checked_name, definitions))
    if repeated := [name for name in names if names.count(name) > 1]:
        raise ValueError(f"two tools are named {repeated[0]!r}")

    match choice:
        case "none" | "auto" | "required":
            mode = choice
        case {"type": "function", "function": {"name": str(name)}}:
            mode, allowed, parallel = "required", [name], False
        case {
            "type": "allowed_tools",
            "allowed_tools": {"mode": "auto" | "required" as mode, "tools": [_, *_] as subset},
        }:
            allowed = list(map(_checked_name, subset))
        case _:
            raise ValueError(
                "tool_choice must be 'none', 'auto', 'required' or {'type': 'function', 'function': {'name':"
                f" ...}}}}, got {choice!r:.80}"
            )
    if unknown := [name for name in allowed if name not in names]:
        raise ValueError(f"tool_choice names {unknown[0]!r:.80}, which is not among the tools")
    if mode == "required" and not names:
        raise ValueError("tool_choice is 'required', but there are no tools")
    functions = (
        Function(name, json.dumps(_schema(tool)), bool(tool["function"].get("strict")))
        for name, tool in zip(names, definitions, strict=True)
        if name in allowed
    )
    return Tools(definitions, mode, tuple(functions), parallel) if names else None


def _schema(tool: Mapping[str, Any]) -> dict[str, Any]:
    return tool["function"].get("parameters") or _NO_ARGUMENTS


def _checked_name(tool: Any) -> str:
    match tool:
        case {"type": "function", "function": {"name": str(name)} as function}:
            if not re.fullmatch(f"{NAME_CHARACTERS}{{1,128}}", name):
                raise ValueError(f"a tool's name must be 1 to 128 letters, digits or _.:/-, got {name!r:.80}")
            schema = function.get("parameters")
            if schema is not None and not (
                isinstance(schema, Mapping)
                and schema.get("type", "object") == "object"
                and isinstance(schema.get("properties", {}), Mapping)
            ):
                raise ValueError(f"the parameters of the tool {name!r} must be the JSON schema of an object")
            if len(json.dumps(schema, ensure_ascii=False)) > MAX_CHARACTERS:
                raise ValueError(
                    f"the schema of the tool {name!r} is over the limit of {MAX_CHARACTERS:,} characters"
                )
            return name
    raise ValueError(f"a tool must be {{'type': 'function', 'function': {{'name': ...}}}}, got {tool!r:.80}")
