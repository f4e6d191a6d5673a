"""Whatever a grammar allows is valid, and it can always end."""

import functools
import json
import random
import re
import threading
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import numpy as np
import pydantic
import pytest
from chat_models import calls_of, chat_model, object_of, recite, tool, using
from gguf_models import sentence_piece
from models import SMALLEST, build, load
from support import SMOLLM

import fusewright as fw
from fusewright.llm.api.outputs import Completion
from fusewright.llm.loader.gguf.tokenizer import build_tokenizer
from fusewright.llm.text import grammar

ASK = [{"role": "user", "content": "a"}]
STRING, COLOUR = {"type": "string", "title": "Text"}, {"enum": ["red", "reddish", None]}
NODE = {"$ref": "#/$defs/node"}
RICH = object_of(
    ["text", "n", "colour", "unlisted"],
    text=STRING,
    n={"type": "integer", "minimum": 3, "maximum": 120},
    colour=COLOUR,
    code={"type": "string", "pattern": "^[A-Z]{2}-\\d$"},
    short={"type": "string", "minLength": 1, "maxLength": 3},
    maybe={"anyOf": [STRING, {"type": "null"}]},
    flag={"type": ["boolean", "null"]},
    pair={"type": "array", "items": COLOUR, "minItems": 1, "maxItems": 2},
    tree=NODE,
    **{"odd key=": {"const": 1.5}},
) | {"$defs": {"node": object_of(["id"], id={"type": "integer"}, next=NODE)}}
SCHEMAS = {"get": RICH, "get_all": object_of(), "free": {"type": "object"}}
TOOLS = [tool(name, schema, strict=True) for name, schema in SCHEMAS.items()]
FORMATS = "qwen3 qwen3_5_think gemma4_v2 lfm2 llama3_2 mistral_medium_3_5 phi4_mini granite3 gemma3".split()


def prepare(llm, prompt, options):
    return llm._frontend.request(prompt, llm._frontend.options(options))


def allowed(request):
    [mask] = request.next_masks()
    return np.flatnonzero(np.unpackbits(np.frombuffer(mask, np.uint8), bitorder="little"))


def walk(llm, seed, prompt=ASK, **options):
    """A random way through the masks, which leans to the tokens that end a free text."""
    request, draw, vocabulary = prepare(llm, prompt, options), random.Random(seed), llm.tokenizer
    hints = [
        vocabulary.encode(t) for t in ("\n</parameter>\n", "</think>", "<channel|>", "[/THINK]", *"\"'}],")
    ]
    hints += [
        vocabulary.encode(t) for t in ('<|"|>', "<tool_call>", "<|tool_call>", "<|im_end|>", ">\n", ":", "=")
    ]
    planned = []
    while request.finish_reason is None:
        choices = allowed(request).tolist()
        if not planned or planned[0] not in choices:
            fitting = [hint for hint in hints if hint[0] in choices]
            planned = (
                list(draw.choice(fitting)) if fitting and draw.random() < 0.6 else [draw.choice(choices)]
            )
        request.finish_reason = request.append(planned.pop(0), None)
    assert request.finish_reason == "stop"
    return Completion.of(request)


def checked_calls(message):
    for name, arguments in (calls := calls_of(message)):
        jsonschema.validate(arguments, SCHEMAS[name])
    return [name for name, _ in calls]


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("markers", ["special", "plain"])
def test_required_calls_are_valid(name, markers):
    for seed, only in enumerate([None, None, "get", "get", "get", "get_all", "free"]):
        options = {"tools": TOOLS, "tool_choice": tool(only) if only else "required", **using(name)}
        names = checked_calls(message := walk(chat_model(markers), seed, **options).message)
        assert names and message["content"] is None and (only is None or names == [only])


@pytest.mark.parametrize(
    ("name", "markers"), [("qwen2_5", "added"), ("gemma3", "plain"), ("llama3_2", "special")]
)
def test_auto_may_answer_or_make_one_allowed_call(name, markers):
    subset = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [tool("get_all")]}}
    options = {"tools": TOOLS, "tool_choice": subset, "parallel_tool_calls": False, **using(name)}
    found = {tuple(checked_calls(walk(chat_model(markers), seed, **options).message)) for seed in range(30)}
    assert found == {(), ("get_all",)}


def test_with_a_schema_and_tools_the_answer_is_one_or_the_other():
    options = {"tools": TOOLS, "json_schema": {"const": 7}, **using("qwen2_5")}
    messages = [walk(chat_model(), seed, **options).message for seed in range(12)]
    assert {(m["content"], bool(checked_calls(m))) for m in messages} == {("7", False), (None, True)}


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think", "gemma4_v2", "lfm2"])
@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"type": "string", "pattern": "(?=a)"}, "look-around"),
        ({"type": "string", "format": "colour"}, "format"),
        ({"type": "string", "minLength": "x"}, ""),
    ],
)
def test_only_a_strict_tool_is_refused_for_what_cannot_be_enforced(name, schema, cause):
    options, parameters = {"tool_choice": tool("f"), **using(name)}, object_of(a=schema)
    with pytest.raises(ValueError, match=f"tool 'f' can't be enforced.*{cause}"):
        chat_model().stream(ASK, tools=[tool("f", parameters, strict=True)], **options)
    [(_, arguments)] = calls_of(walk(chat_model(), 0, tools=[tool("f", parameters)], **options).message)
    jsonschema.validate(arguments, object_of(a={"type": schema["type"]}))


@pytest.mark.parametrize("markers", ["special", "added", "plain"])
@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think", "gemma4_v2", "mistral_medium_3_5"])
def test_a_schema_starts_after_the_reasoning(name, markers):
    answers = [walk(chat_model(markers), seed, json_schema=RICH, **using(name)) for seed in range(12)]
    for done in answers:
        jsonschema.validate(json.loads(done.message["content"]), RICH)
    assert any(done.reasoning_tokens for done in answers)


@pytest.mark.parametrize("option", [{"regex": "[0-9]+"}, {"grammar": "start: /[0-9]/+\n%ignore / /"}])
def test_reasoning_is_left_as_the_model_writes_it(monkeypatch, option):
    recite(monkeypatch, llm := chat_model("added"), "<think>\nIs it {4}?\n</think>\n\n42")
    done = llm.generate(ASK, **option, **using("qwen3"))
    assert done.message == {"role": "assistant", "content": "42", "reasoning_content": "Is it {4}?"}


def test_each_prompt_of_a_batch_follows_its_own_constraint():
    llm, schema = (
        chat_model(),
        object_of(colour=COLOUR, ok={"type": "boolean"}) | {"additionalProperties": False},
    )
    own = [{"json_schema": schema}, {"regex": r"^\d{3}/é🙂$"}, {"grammar": 'start: "(" start ")" | "x"'}, {}]
    options = {"temperature": 1.0, "max_new_tokens": 300, "seed": 0}
    found, digits, nested, free = llm.generate_batch(
        ["a"] * 4, per_prompt=[*own[:3], {"seed": 0, "max_new_tokens": 9}], ignore_eos=True, **options
    )
    jsonschema.validate(json.loads(found.text), schema)
    assert re.fullmatch(r"[0-9]{3}/é🙂", digits.text) and re.fullmatch(r"\(*x\)*", nested.text)
    assert {found.finish_reason, digits.finish_reason, nested.finish_reason} == {"stop"}
    assert free == llm.generate("a", ignore_eos=True, **options | {"max_new_tokens": 9})
    assert "".join(llm.stream("a", json_schema=json.dumps(schema), **options)) == found.text


def test_a_regex_holds_on_each_code_path(path):
    assert re.fullmatch("[xy][0-9]", load()[1].chat().send("a", regex="[xy][0-9]").text)


def test_a_model_that_loves_whitespace_still_ends():
    llm, schema = chat_model(), object_of(a={"type": "null"}) | {"additionalProperties": False}
    bias = {llm.tokenizer.encode(space)[0]: 100 - i for i, space in enumerate("\n \t\r")}
    unbounded = {"x-guidance": {"whitespace_pattern": r"\s+"}}
    done = llm.generate("a", json_schema=schema | unbounded, logit_bias=bias, max_new_tokens=200)
    assert json.loads(done.text) == {"a": None} and done.finish_reason == "stop" and " " * 20 in done.text


def test_every_end_token_is_allowed_once_the_text_matches_and_none_before():
    llm = chat_model()
    a, own = llm.tokenizer.encode("a<s>")
    request = prepare(llm, "a", {"regex": "a+", "stop_token_ids": [own]})
    assert allowed(request).tolist() == [a]
    request.append(a, None)
    assert set(allowed(request)) == {a, own, *llm._frontend.generation_config["eos_token_id"]}


def test_a_message_keeps_the_opening_space_that_its_regex_asks_for():
    vocabulary = build_tokenizer(sentence_piece() | {"tokenizer.chat_template": "{{ messages[0].content }}"})
    llm = fw.load(build(SMALLEST | {"vocab_size": len(vocabulary)}), device="cpu", tokenizer=vocabulary)
    for text in (" ab", "ab 語", "<s></s>"):
        assert llm.generate(ASK, regex=text).message["content"] == text


def test_a_pydantic_class_is_a_schema():
    class Answer(pydantic.BaseModel):
        ok: bool

    Answer.model_validate_json(walk(chat_model(), 0, "a", json_schema=Answer).text)


def test_a_grammar_is_compiled_once_and_holds_up_no_other(monkeypatch):
    llm, build_grammar, compiled = chat_model(), grammar.answer_grammar, []

    def meanwhile(rules, *arguments):
        compiled.append(rules.constraint.source)
        if rules.constraint.source == "outer":
            with ThreadPoolExecutor(1) as pool:
                assert pool.submit(llm.generate, "a", regex="inner").result(20).text == "inner"
        return build_grammar(rules, *arguments)

    monkeypatch.setattr(grammar, "answer_grammar", meanwhile)
    assert [done.text for done in llm.generate_batch(["a", "b"], regex="outer")] == ["outer"] * 2
    assert compiled == ["outer", "inner"]


def test_a_long_chain_of_rules_does_not_overflow_the_stack():
    chain = "".join(f"r{i}:r{i + 1}\n" for i in range(7000))
    assert chat_model().generate("a", grammar=f'start: r0\n{chain}r7000: "end"').text == "end"
    assert threading.stack_size() == 0


def test_a_grammar_that_proves_too_costly_ends_its_request_with_the_cause():
    wide = object_of([], **{f"k{i}": {"type": "null"} for i in range(600)})
    with pytest.raises(ValueError, match=r"failed while generating.*max is 2000"):
        chat_model().generate("a", json_schema=wide)
    assert chat_model().generate("a", regex="ok").text == "ok"


@pytest.mark.hub
def test_a_real_model_without_a_format_of_its_own_calls_a_tool_and_fills_a_schema():
    chat, place = fw.load(SMOLLM, dtype="float32").chat(), object_of(city={"type": "string"})
    options = {"tools": [tool("get_weather", place)], "max_new_tokens": 60}
    done = chat.send("What is the weather in Paris?", tool_choice="required", **options)
    assert calls_of(done.message) == [("get_weather", {"city": "Paris"})] and done.finish_reason == "stop"
    result = {"role": "tool", "content": "There is snow."}
    again = chat.send(result, tool_choice="none", json_schema={"enum": ["sun", "rain", "snow"]}, **options)
    assert again.text == '"snow"' and again.cached_tokens >= done.prompt_tokens


def nested(depth):
    return functools.reduce(lambda inner, _: {"items": inner}, range(depth), {})


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"json_schema": {"not": STRING}}, r"json_schema can't be enforced: .*\"not\""),
        ({"json_schema": object_of(a={"uniqueItems": True})}, "uniqueItems"),
        ({"json_schema": {"$ref": "other.json"}}, "other.json"),
        ({"json_schema": {"$ref": "#"}}, "no token can continue"),
        ({"json_schema": {"type": "integer", "minimum": 2, "maximum": 1}}, "Unsatisfiable"),
        ({"json_schema": "{"}, "json_schema is not JSON"),
        ({"json_schema": {"const": {1}}}, "json_schema is not JSON"),
        ({"json_schema": [1]}, "json_schema must be a dict"),
        ({"json_schema": nested(5000)}, "more than 64 deep"),
        ({"json_schema": {"enum": ["abc"] * 10**5}}, "limit of 100,000"),
        ({"regex": "(a"}, "regex can't be enforced.*unclosed group"),
        ({"regex": r"(a)\1"}, "backreferences"),
        ({"regex": ""}, "regex is empty"),
        ({"regex": "\ud800"}, "not valid Unicode"),
        ({"grammar": "start: missing"}, "grammar can't be enforced.*missing"),
        ({"regex": "a", "grammar": "b"}, "at most one"),
    ],
)
def test_a_bad_constraint_is_refused_by_name_before_the_first_read(options, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        chat_model().stream("a", **options)
