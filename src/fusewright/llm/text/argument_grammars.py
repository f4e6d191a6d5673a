"""A function's JSON schema as a grammar of its arguments, in each syntax that `arguments` reads.

What a syntax has no spelling for is left to llguidance as JSON, which the parsers also take. A grammar
allows less than its schema: keys come in one order, and arguments that are listed are the only ones.
"""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from llguidance import regex_to_lark

from fusewright.llm.text.formats import GEMMA_QUOTE
from fusewright.llm.text.lark import TEXT, Lark, either, literal
from fusewright.llm.text.schemas import JSON_TYPES, assertions, definition, json_type, types_of

Schema = Mapping[str, Any]

_OBJECT = {"type", "properties", "required", "additionalProperties"}
_ARRAY = {"type", "items", "minItems", "maxItems"}
_STRING = {"type", "minLength", "maxLength", "pattern"}
_PYTHON_CONSTANTS = {"boolean": ["True", "False"], "null": ["None"]}
_END_OF_PARAMETER = "\n</parameter>\n"


class JsonArguments:
    """Unless it is strict, a keyword that can't be enforced is passed over."""

    def __init__(self, lark: Lark, root: Schema, is_strict: bool) -> None:
        self.lark, self.root, self.is_strict = lark, root, is_strict

    def build(self) -> str:
        root = self.root
        is_plain = assertions(root).keys() <= _OBJECT and "properties" in root
        closed = {"additionalProperties": False, "properties": _properties(root)} if is_plain else {}
        return self.lark.json({**root, "type": "object", **closed}, lenient=not self.is_strict)


class _Members(JsonArguments):
    """Syntaxes that write the keys themselves."""

    separator, any_key = "", "/[A-Za-z_][A-Za-z0-9_]*/"
    key_format: tuple[str, str]  # the text on either side of a key

    def build(self) -> str:
        self.refuse_if_strict(assertions(self.root).keys() - _OBJECT)
        return self.members(self.root)

    def value(self, schema: Any) -> str:
        raise NotImplementedError

    def spell_key(self, key: str) -> str:
        return key if re.fullmatch(r"[\w.$-]+", key) else json.dumps(key, ensure_ascii=False)

    def order(self, keys: list[str]) -> list[str]:
        return keys

    def members(self, schema: Schema) -> str:
        lark, separator, (before, after) = self.lark, literal(self.separator), self.key_format
        properties = _properties(schema)
        others = schema.get("additionalProperties", "properties" not in schema)
        if not properties and others is not False:
            key = lark.terminal(f"{literal(before)} {self.any_key} {literal(after)}")
            member = lark.rule(f"{key} {self.value(others)}")
            return f"({member} ({separator} {member})*)?"
        first = rest = '""'  # the members from here on, without and with one before them
        for key in reversed(self.order([key for key in properties if properties[key] is not False])):
            member = lark.rule(
                f"{literal(before + self.spell_key(key) + after)} {self.value(properties[key])}"
            )
            is_required = key in schema.get("required", ())
            first = lark.rule(f"{member} {rest}" + ("" if is_required else f" | {first}"))
            rest = lark.rule(f"({separator} {member}){'' if is_required else '?'} {rest}")
        return first

    def options(self, schema: Any) -> Iterator[Schema]:
        """`schema` as alternatives, through references, `anyOf` and lists of types."""
        pending, seen = [schema], set[str]()
        while pending:
            match option := assertions(schema := pending.pop(0)):
                case {"$ref": name} if len(option) == 1 and definition(name, self.root) is not None:
                    pending += [] if name in seen else [definition(name, self.root)]
                    seen.add(name)
                case {"anyOf": list(choices)} if len(option) == 1:
                    pending += choices
                case {"enum": _} | {"const": _}:
                    yield option
                case {"type": list(names)}:
                    pending += [{**option, "type": name} for name in names]
                case {"type": "null" | "boolean" as name} if not option.keys() & {"$ref", "not", "allOf"}:
                    yield {"type": name}
                case _ if option:
                    yield option
                case _ if schema is not False:
                    pending += [{"type": name} for name in JSON_TYPES]

    def json(self, schema: Schema) -> str:
        if references := re.findall(r'"\$ref": "(.*?)"', json.dumps(schema)):
            schema = {**schema, **{k: self.root[k] for k in ("$defs", "definitions") if k in self.root}}
            references = re.findall(r'"\$ref": "(.*?)"', json.dumps(schema))
        if not all(name.startswith(("#/$defs/", "#/definitions/")) for name in references):
            raise ValueError('in this model\'s syntax a "$ref" must point into "$defs"')
        return self.lark.json(schema, lenient=not self.is_strict)

    def python(self, schema: Schema) -> str:
        """Templates that print a value as Python does have taught its constants."""
        constants = _PYTHON_CONSTANTS.get(str(schema.get("type")), []) if len(schema) == 1 else []
        return either([self.json(schema), *map(literal, constants)])

    def text(self, schema: Schema) -> str:
        """A string that has no escapes, as the body of a terminal."""
        self.refuse_if_strict(schema.keys() - _STRING)
        low, high = schema.get("minLength", 0), schema.get("maxLength", "")
        conditions = [f"/(?s:.{{{low},{high}}})/"]
        if pattern := schema.get("pattern"):
            start, end = ("" if pattern[at] == anchor else TEXT for at, anchor in ((0, "^"), (-1, "$")))
            conditions.append(f"({start} /{regex_to_lark(pattern, 'dw')}/ {end})")
        return " & ".join(conditions)

    def refuse_if_strict(self, keywords: set[str]) -> None:
        if keywords and self.is_strict:
            raise ValueError(f"this model's syntax has no grammar for {json.dumps(sorted(keywords))} here")


class PythonArguments(_Members):
    separator, key_format = ", ", ("", "=")

    def value(self, schema: Any) -> str:
        options = list(self.options(schema))
        single_quoted = [r"/'([^'\\]|\\.)*'/"] * ({"type": "string"} in options)
        return either([*map(self.python, options), *single_quoted])


class GemmaArguments(_Members):
    separator, key_format = ",", ("", ":")

    def __init__(self, lark: Lark, root: Schema, is_strict: bool) -> None:
        super().__init__(lark, root, is_strict)
        self._rules: dict[str, str] = {}  # by schema, since one may hold itself

    def order(self, keys: list[str]) -> list[str]:
        return sorted(keys, key=str.lower)  # as its template does

    def value(self, schema: Any) -> str:
        if (key := json.dumps(assertions(schema))) not in self._rules:
            self._rules[key] = self.lark.name()
            self.lark.rule(either(map(self._option, self.options(schema))), self._rules[key])
        return self._rules[key]

    def _option(self, schema: Schema) -> str:
        lark, kind, quote = self.lark, schema.get("type"), self.lark.syntax(GEMMA_QUOTE)
        if (values := _values(schema)) is not None:
            return either(
                f"{quote} {literal(v)} {quote}" if isinstance(v, str) else self.json({"const": v})
                for v in values
            )
        if schema == {"type": "string"}:
            return f"{quote} {lark.until(GEMMA_QUOTE)}"
        if kind == "string" and GEMMA_QUOTE in lark.markers and schema.keys() <= _STRING:
            return f"{quote} {lark.terminal(self.text(schema))} {quote}"
        if kind == "object" and schema.keys() <= _OBJECT:
            return f'"{{" {self.members(schema)} "}}"'
        if (
            kind == "array"
            and schema.keys() <= _ARRAY
            and schema.get("items")
            and schema.get("maxItems") != 0
        ):
            low, high, item = schema.get("minItems", 0), schema.get("maxItems"), self.value(schema["items"])
            more = f'("," {item}){{{max(low - 1, 0)},{"" if high is None else high - 1}}}' * (high != 1)
            return f'"[" ({item} {more}){"" if low else "?"} "]"'
        if schema == {"type": "array"}:
            return self._option({**schema, "items": True})
        return self.json(schema)


class XmlArguments(_Members):
    key_format, any_key = ("<parameter=", ">\n"), r"/[^>\n]+/"

    def spell_key(self, key: str) -> str:
        if re.search("[>\n]", key):
            raise ValueError(f"this model's syntax cannot spell the parameter {key!r:.80}")
        return key

    def value(self, schema: Any) -> str:
        options, end = list(self.options(schema)), literal(_END_OF_PARAMETER)
        strings = [option for option in options if "string" in types_of(option, self.root)]
        others = [option for option in options if option not in strings]
        if not strings:
            return f"{either(map(self.python, others))} {end}"
        # Without quotes, what is meant as a string may be read as another type, and escape its conditions.
        if any(_values(option) is None for option in strings) and any(len(option) > 1 for option in others):
            self.refuse_if_strict({"anyOf"})
        return either([*map(self._string, strings), *(f"{self.python(option)} {end}" for option in others)])

    def _string(self, schema: Schema) -> str:
        if (values := _values(schema)) is not None:
            spelled = (value if isinstance(value, str) else json.dumps(value) for value in values)
            return either(literal(text + _END_OF_PARAMETER) for text in spelled)
        without_tag = f'({self.text(schema)}) & ~({TEXT} "</parameter>" {TEXT})'
        return self.lark.terminal(f"({without_tag}) {literal(_END_OF_PARAMETER)}")


ARGUMENT_GRAMMARS = {
    "json": JsonArguments,
    "python": PythonArguments,
    "gemma": GemmaArguments,
    "xml": XmlArguments,
}


def _properties(schema: Schema) -> dict[str, Any]:
    """With those that only `required` names."""
    listed, others = schema.get("properties", {}), schema.get("additionalProperties", True)
    return listed | {key: others for key in schema.get("required", ()) if key not in listed}


def _values(schema: Schema) -> list[Any] | None:
    """Those of a schema that only lists them."""
    if schema.keys() - {"type"} not in ({"enum"}, {"const"}):
        return None
    allowed = types_of({"type": schema.get("type", JSON_TYPES)}, {})
    return [value for value in schema.get("enum", [schema.get("const")]) if json_type(value) in allowed]
