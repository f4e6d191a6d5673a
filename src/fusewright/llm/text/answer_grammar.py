"""The grammar of a whole answer: its reasoning, which is free, and then its text or its tool calls."""

import json
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from llguidance import regex_to_lark

from fusewright.llm.text.argument_grammars import ARGUMENT_GRAMMARS
from fusewright.llm.text.formats import (
    CHANNEL,
    CONSTRAIN,
    END,
    HARMONY,
    MESSAGE,
    START,
    AnswerSyntax,
    ToolFormat,
)
from fusewright.llm.text.lark import TEXT, Lark, either, literal
from fusewright.llm.text.schemas import JSON_TYPES, Constraint, types_of
from fusewright.llm.text.tools import Function, Tools

Validate = Callable[[str], str]  # gives what is wrong with a grammar, or the empty string


class AnswerRules(NamedTuple):
    """All that a grammar depends on, and so the key of their cache."""

    syntax: AnswerSyntax
    constraint: Constraint | None
    tools: Tools | None  # None unless it may call them

    @property
    def is_free(self) -> bool:
        """Whether the answer may be any text."""
        return self.constraint is None and (self.tools is None or self.tools.choice == "auto")


def answer_grammar(rules: AnswerRules, special: Mapping[str, int], validate: Validate) -> str:
    """In llguidance's JSON form, since the caller's own grammar has its own names and `%ignore`."""
    (syntax, constraint, tools), text, nested = rules, "", []
    lark = Lark({marker: special[marker] for marker in syntax.markers if marker in special})
    if constraint is not None and (tools is None or tools.choice == "auto"):
        kind, source = constraint
        if kind == "json_schema":
            text = lark.json(json.loads(source))
        elif kind == "regex":
            text = f"/{regex_to_lark(source, 'd')}/"
        else:
            text = "@own"
            nested.append({"name": "own", "lark_grammar": source})
    functions = []
    if tools is not None and syntax.calls is not None:
        functions = [_call(lark, syntax.calls, f, index, validate) for index, f in enumerate(tools.callable)]
    lark.rule((_harmony_answer if syntax.is_harmony else _answer)(lark, rules, functions, text), "start")
    # Or llguidance would read ahead through all text that is forced, and hold up the batch while it does.
    lark.add('%llguidance {"no_forcing": true}')
    return json.dumps({"grammars": [{"lark_grammar": str(lark)}, *nested]})


def _answer(lark: Lark, rules: AnswerRules, functions: list[str], text: str) -> str:
    """`text` is the rule of the caller's constraint, if the answer may match that."""
    options = []
    if rules.tools is not None and (calls := rules.syntax.calls) is not None:
        after_open = _calls(lark, calls, either(functions), rules.tools.parallel)
        if calls.is_bare:
            options += [
                f"({lark.syntax(calls.open)})? {after_open}",
                *[r"/(?s:\s*[^{\s].*)/"] * rules.is_free,
            ]
        elif rules.is_free:
            options += [f"{lark.until(calls.open)} {after_open}", TEXT]
        else:
            options += [f"{lark.syntax(calls.open)} {after_open}"]
    return f"{_reasoning(lark, rules.syntax)} {either(filter(None, [*options, text]))}"


def _harmony_answer(lark: Lark, rules: AnswerRules, calls: list[str], text: str) -> str:
    """At most one message of reasoning and one preamble, so that a model can't evade the last for ever."""
    syntax, text = rules.syntax, TEXT if rules.is_free else text
    body = f"{lark.until(END)} {lark.syntax(f'{START}assistant')}"  # and the start of the next message
    if syntax.reasoning is None:
        then_call = f"{body} {either(calls)}" if calls and (rules.is_free or not text) else ""
        return either(filter(None, [text, then_call]))
    reasoning = body if syntax.starts_in_reasoning else f"({lark.syntax(syntax.reasoning.open)} {body})?"
    preamble = f"({lark.syntax(f'{CHANNEL}commentary{MESSAGE}')} {body})?" * rules.is_free
    final = f"{lark.syntax(f'{CHANNEL}final')} {_type(lark)} {lark.syntax(MESSAGE)} {text}"
    return f"{reasoning} {preamble} {either([*calls, final] if text else calls)}"


def _type(lark: Lark) -> str:
    """Of a harmony message's body."""
    return f'(" json" | " "? {lark.syntax(CONSTRAIN)} ("json" | "JSON"))?'


def _reasoning(lark: Lark, syntax: AnswerSyntax) -> str:
    if syntax.reasoning is None:
        return ""
    rest = rf"{lark.until(syntax.reasoning.close)} /\n{{1,2}}/?"
    return rest if syntax.starts_in_reasoning else f"({lark.syntax(syntax.reasoning.open)} {rest})?"


def _calls(lark: Lark, calls: ToolFormat, functions: str, parallel: bool) -> str:
    """All of an answer's, from after the first opening marker."""
    call, close = lark.rule(functions), lark.syntax(calls.close)
    if calls.is_list:
        return f'/ ?\\[/ {call} {f"""(", " {call})*""" * parallel} "]" {close}'
    another = f"({literal(calls.between)} {lark.syntax(calls.open)} {call} {close})*"
    return f"{call} {close} {another * (parallel and calls.is_parallel)}"


def _call(lark: Lark, calls: ToolFormat, function: Function, index: int, validate: Validate) -> str:
    """A function that is not strict is held to its arguments' names and types, if no more can be enforced."""
    schema, suffix = function.schema, calls.pieces[2]
    for attempt in (schema,) if function.is_strict else (schema, _outline(schema)):
        own = Lark(lark.markers, f"f{index}")
        try:
            arguments = ARGUMENT_GRAMMARS[calls.syntax](own, attempt, function.is_strict).build()
            name = own.rule(f"{_head(own, calls, function.name)} {arguments} {own.syntax(suffix)}")
            error = validate(f"start: {name}\n{own}")
        except ValueError as refusal:
            error = str(refusal)
        except (TypeError, AttributeError, KeyError):  # a keyword's value is not of its type
            error = validate(f"start: %json {function.parameters}") or "it is not a valid schema"
        except RecursionError:
            error = "its references are nested too deep"
        if not error:
            lark.add(str(own))
            return name
    raise ValueError(f"the parameters of the tool {function.name!r} can't be enforced: {error}")


def _head(lark: Lark, calls: ToolFormat, name: str) -> str:
    """What comes before a call's arguments. Harmony's recipient stands on either side of the channel."""
    prefix, infix, _ = calls.pieces
    if calls is not HARMONY:
        return lark.syntax(prefix + name + infix)
    channel, recipient = f'{lark.syntax(CHANNEL)} ("commentary" | "analysis")', literal(calls.open + name)
    return f"({channel} {recipient} | {recipient} {channel}) {_type(lark)} {lark.syntax(infix)}"


def _outline(schema: Mapping[str, Any]) -> dict[str, Any]:
    properties, required = {}, schema.get("required")
    for key, value in schema.get("properties", {}).items():
        properties[key] = {"type": sorted(types_of(value, schema) & {"integer", *JSON_TYPES}) or JSON_TYPES}
    names = [key for key in required if isinstance(key, str)] if isinstance(required, list) else []
    return {"type": "object", "properties": properties, "required": names}
