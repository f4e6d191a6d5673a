"""Anthropic's Messages, through its own client."""

import json

import anthropic
import pytest
from servers import HI, NAME

SCHEMA = {
    "type": "object",
    "properties": {"city": {"enum": ["Oslo", "Rome"]}},
    "required": ["city"],
    "additionalProperties": False,
}
TOOLS = [{"name": name, "input_schema": SCHEMA} for name in ("weather", "time")]
THINKING = {"type": "adaptive"}
CALL = "<think>Hm.</think>Let me look.\n"
CALL += '<tool_call>\n{"name": "time", "arguments": {"city": "Oslo"}}\n</tool_call>'


def whole(served, messages=HI, max_tokens=500, **options):
    return served.anthropic.messages.create(model=NAME, messages=messages, max_tokens=max_tokens, **options)


def streamed(served, messages=HI, max_tokens=500, **options):
    with served.anthropic.messages.stream(
        model=NAME, messages=messages, max_tokens=max_tokens, **options
    ) as stream:
        return stream.get_final_message()


both = pytest.mark.parametrize("ask", [whole, streamed])


@both
@pytest.mark.parametrize(
    ("options", "text", "reason", "sequence"),
    [
        ({}, "One é two", "end_turn", None),
        ({"max_tokens": 3}, "One", "max_tokens", None),
        ({"stop_sequences": ["x", " tw"]}, "One é", "stop_sequence", " tw"),
        (
            {"messages": [{"role": "user", "content": "a" * 1017}]},
            "One",
            "model_context_window_exceeded",
            None,
        ),
    ],
)
def test_why_a_message_ends(served, ask, options, text, reason, sequence):
    served.say("One é two")
    message = ask(served, **options)
    assert ([b.text for b in message.content], message.stop_reason, message.stop_sequence) == (
        [text],
        reason,
        sequence,
    )


@both
def test_a_tool_loop(served, ask):
    served.say(CALL)
    message = ask(served, tools=TOOLS, thinking=THINKING)
    thought, text, call = message.content
    assert (thought.thinking, text.text, call.name, call.input) == (
        "Hm.",
        "Let me look.",
        "time",
        {"city": "Oslo"},
    )
    assert message.stop_reason == "tool_use" and message.usage.output_tokens == len(CALL) + 1
    result = {"type": "tool_result", "tool_use_id": call.id, "content": [{"type": "text", "text": "Noon"}]}
    turns = [
        {"role": "assistant", "content": message.content},
        {"role": "user", "content": [result, {"type": "text", "text": "And?"}]},
    ]
    ask(served, HI + turns, 1, tools=TOOLS, thinking=THINKING)
    assert served.prompt.endswith(
        "<think>Hm.</think>Let me look."
        '<tool_call>{"name": "time", "arguments": {"city": "Oslo"}}</tool_call></s>'
        "<tool>Noon</s><user>And?</s><assistant>"
    )


@both
def test_a_call_that_is_cut_off_is_still_an_object(served, ask):
    served.say(CALL)
    message = ask(served, max_tokens=CALL.index("slo"), tools=TOOLS, thinking=THINKING)
    assert (message.stop_reason, message.content[-1].input) == ("max_tokens", {})


def test_random_weights_obey_tool_choice_and_a_schema(served):
    """Both requests have tools, as only then does the template close the reasoning."""
    [call] = whole(served, tools=TOOLS, tool_choice={"type": "tool", "name": "time"}).content
    output = {"format": {"type": "json_schema", "schema": SCHEMA}}
    [text] = whole(served, tools=TOOLS, tool_choice={"type": "none"}, output_config=output).content
    assert served.prompt.endswith("</think>")
    assert call.name == "time" and {call.input["city"], json.loads(text.text)["city"]} <= {"Oslo", "Rome"}


def test_a_last_turn_of_the_assistant_is_continued(served):
    whole(served, [*HI, {"role": "assistant", "content": "Well,"}], 1)
    assert served.prompt.endswith("<assistant>Well,")


@both
def test_a_changing_billing_line_and_a_late_system_message_keep_the_cache(served, ask):
    def system(turn):
        lines = [f"x-anthropic-billing-header: cch={turn};", f"{ask.__name__} " * 30]
        return [{"type": "text", "text": line, "cache_control": {"type": "ephemeral"}} for line in lines]

    messages = [*HI, {"role": "system", "content": "Late."}]
    first, second = (
        ask(served, HI, 1, system=system(1)).usage,
        ask(served, messages, 1, system=system(2)).usage,
    )
    assert first.cache_read_input_tokens == 0 and second.cache_read_input_tokens >= 128
    counted = served.anthropic.messages.count_tokens(
        model=NAME, messages=messages, system=system(3)
    ).input_tokens
    assert (
        counted == second.input_tokens + second.cache_read_input_tokens == served.last_request.prompt_length
    )


def test_tokens_are_counted_with_tools_and_past_the_context(served):
    count = served.anthropic.messages.count_tokens
    used = whole(served, max_tokens=1, tools=TOOLS).usage
    assert (
        count(model=NAME, messages=HI, tools=TOOLS).input_tokens
        == used.input_tokens + used.cache_read_input_tokens
    )
    assert count(model=NAME, messages=[{"role": "user", "content": "a" * 5000}]).input_tokens == 5004


def test_errors_have_anthropics_form(served):
    assert [model.id for model in served.anthropic.models.list()] == [NAME]
    with pytest.raises(anthropic.BadRequestError, match=r"prompt is too long.* 2004 .* 1024") as raised:
        streamed(served, [{"role": "user", "content": "a" * 2000}])
    assert (raised.value.body["type"], raised.value.body["error"]["type"]) == (
        "error",
        "invalid_request_error",
    )
    image = {"type": "image", "source": {"type": "url", "url": f"{served.url}/health"}}
    with pytest.raises(anthropic.BadRequestError, match=r"messages\.0\.content\.0.*image"):
        whole(served, [{"role": "user", "content": [image]}])
