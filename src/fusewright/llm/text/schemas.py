"""The options `json_schema`, `regex` and `grammar`, checked, and what other syntaxes ask of a schema."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

MAX_CHARACTERS = 100_000  # of a schema as JSON, a regex or a grammar
MAX_DEPTH = 64  # of nested objects and lists

_TYPES = {bool: "boolean", int: "integer", float: "number", str: "string", list: "array", dict: "object"}
JSON_TYPES = ["string", "number", "boolean", "null", "array", "object"]
_ASSERTIONS = frozenset(
    "type enum const $ref $dynamicRef $recursiveRef anyOf oneOf allOf not if then else multipleOf minimum"
    " maximum exclusiveMinimum exclusiveMaximum minLength maxLength pattern format items prefixItems"
    " minItems maxItems uniqueItems contains unevaluatedItems properties required additionalProperties"
    " patternProperties propertyNames minProperties maxProperties dependencies dependentRequired"
    " dependentSchemas additionalItems unevaluatedProperties".split()
)


class Constraint(NamedTuple):
    kind: str  # the option's name
    source: str


def check_constraint(options: Mapping[str, Any]) -> Constraint | None:
    if not (kinds := [kind for kind in ("json_schema", "regex", "grammar") if kind in options]):
        return None
    if len(kinds) > 1:
        raise ValueError(f"give at most one of json_schema, regex and grammar, got {' and '.join(kinds)}")
    value = options[kind := kinds[0]]
    if kind == "json_schema":
        return Constraint(kind, json.dumps(_checked_schema(value)))
    if not isinstance(value, str):
        raise TypeError(f"{kind} must be a string, got {type(value).__name__}")
    if not value:
        raise ValueError(f"{kind} is empty")
    return Constraint(kind, checked_json(kind, value))


def _checked_schema(schema: Any) -> dict[str, Any]:
    if isinstance(schema, str):
        text = checked_json("json_schema", schema).removeprefix("\ufeff")
        try:
            schema = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise ValueError(f"json_schema is not JSON: {error}") from None
    if isinstance(schema, type) and hasattr(schema, "model_json_schema"):
        schema = schema.model_json_schema()
    if not isinstance(schema, Mapping):
        raise TypeError(
            f"json_schema must be a dict, its JSON or a pydantic class, got {type(schema).__name__}"
        )
    return checked_json("json_schema", schema)


def checked_json(name: str, value: Any, max_characters: int = MAX_CHARACTERS) -> Any:
    """A copy of `value` in plain dicts and lists."""
    level, count = [value], 0
    for _ in range(MAX_DEPTH + 1):  # by levels, so that a value that holds itself is refused too
        nested = [item for item in level if isinstance(item, (Mapping, list, tuple))]
        if not nested or (count := count + sum(map(len, nested))) > max_characters:
            break
        level = [child for item in nested for child in (item.values() if isinstance(item, Mapping) else item)]
    else:
        raise ValueError(f"{name} is nested more than {MAX_DEPTH} deep")
    try:
        text = json.dumps(value, ensure_ascii=False, allow_nan=False) if count <= max_characters else None
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} is not JSON: {error}") from None
    if text is None or len(text) > max_characters:
        raise ValueError(f"{name} is longer than the limit of {max_characters:,} characters")
    try:
        return json.loads(text.encode())
    except UnicodeEncodeError:
        raise ValueError(f"{name} is not valid Unicode") from None


def json_type(value: Any) -> str:
    return _TYPES.get(type(value), "null")


def assertions(schema: Any) -> dict[str, Any]:
    """The keywords that limit a value."""
    return (
        {key: value for key, value in schema.items() if key in _ASSERTIONS}
        if isinstance(schema, dict)
        else {}
    )


def definition(reference: Any, root: Mapping[str, Any]) -> Any:
    """What a `$ref` into the root's definitions names. None for any other."""
    match str(reference).split("/"):
        case ["#", "$defs" | "definitions" as section, name] if isinstance(root.get(section), dict):
            return root[section].get(name)
    return None


def types_of(schema: Any, root: Mapping[str, Any]) -> set[str]:
    """The JSON types that a value may have, as far as the schema plainly says."""
    types, seen, pending = set[str](), set[int](), [schema]
    while pending:
        if id(schema := pending.pop()) in seen:
            continue
        seen.add(id(schema))
        match schema:
            case {"const": value}:
                types.add(json_type(value))
            case {"enum": list(values)}:
                types.update(map(json_type, values))
            case {"type": str(name)}:
                types.add(name)
            case {"type": list(names)}:
                types.update(map(str, names))
            case {"$ref": reference}:
                pending.append(definition(reference, root))
            case {"anyOf": list(options)} | {"oneOf": list(options)} | {"allOf": list(options)}:
                pending += options
            case _:
                types.update(JSON_TYPES)
    return types | {"integer"} if "number" in types else types
