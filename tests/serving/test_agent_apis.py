"""The Responses and Messages APIs. The openai and anthropic packages are the clients, and their models judge
the shape of replies and events."""

import json

import anthropic
import openai
import pydantic
import pytest
from anthropic.types import Message, RawMessageStreamEvent
from openai.types.responses import Response, ResponseStreamEvent

from nanovllm.client.updates import Update
from nanovllm.serving.apis import completion
from nanovllm.serving.apis.anthropic_body import MessagesBody
from nanovllm.serving.apis.api import Api
from nanovllm.serving.apis.bodies import CHAT, MESSAGES, RESPONSES
from nanovllm.serving.apis.responses_body import ResponsesBody
from nanovllm.text.parser import Parsed, ToolCall
from tests import support
from tests.serving.processes import serving
from tests.text import tool_models
from tests.text.tool_models import ASK, WEATHER

SCHEMA = WEATHER["function"]["parameters"]
FUNCTION = {"type": "function", "name": "get_weather", "parameters": SCHEMA}
TOOL = {"name": "get_weather", "input_schema": SCHEMA}
THINKING = {"type": "enabled", "budget_tokens": 50}
BODIES = {RESPONSES: {"input": ASK, "tools": [FUNCTION]}, MESSAGES: {"messages": ASK, "tools": [TOOL]}}
PICTURE = "data:image/png;base64,AAAA"


class Verdict(pydantic.BaseModel):
    is_cold: bool


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tool_models.scripted_model(tmp_path_factory.mktemp("scripted"))


@pytest.fixture(scope="module")
def server(model, tmp_path_factory):
    flags = "--served-model-name", "m", "--enable-auto-tool-choice"
    with serving(model, tmp_path_factory.mktemp("server"), *flags, key="sesame") as server:
        yield server
        server.wait_until_idle()


@pytest.fixture(scope="module")
def responses(server):
    with server.client() as client:
        yield client.responses


def anthropic_client(server, key):
    http = anthropic.DefaultHttpxClient(trust_env=False)
    return anthropic.Anthropic(base_url=server.url, api_key=key, max_retries=0, http_client=http)


@pytest.fixture(scope="module")
def messages(server):
    with anthropic_client(server, "sesame") as client:
        yield client.messages


@pytest.fixture(scope="module")
def api(model):
    with support.engine(model) as llm:
        yield Api(llm._client, "m")


def post(server, url, body):
    status, text = server.fetch(url, body)
    assert status == 200, text
    return json.loads(text)


def events(server, url, body):
    """Each must be sent under its own type."""
    status, text = server.fetch(url, {**body, "stream": True})
    assert status == 200, text
    found = []
    for part in text.removesuffix("\n\n").split("\n\n"):
        name, data = part.split("\n")
        found.append(json.loads(data.removeprefix("data: ")))
        assert name == f"event: {found[-1]['type']}"
    return found


def chat_length(server, reasoning):
    """Of the tool loop's second prompt, as a chat."""
    call = {"id": "1", "function": {"name": "get_weather", "arguments": '{"city": "Oslo"}'}}
    reply = {"role": "assistant", "reasoning": reasoning, "content": "One moment.", "tool_calls": [call]}
    history = [{"role": "system", "content": "Be brief."}, *ASK, reply, {"role": "tool", "content": "-3"}]
    return post(server, "/tokenize", {"messages": history, "tools": [WEATHER]})["count"]


@pytest.mark.parametrize("streamed", [False, True])
def test_the_openai_package_completes_a_tool_loop(server, responses, streamed):
    def ask(items):
        fields = {"model": "m", "input": items, "instructions": "Be brief.", "tools": [FUNCTION]}
        if not streamed:
            return responses.create(**fields, temperature=0)
        with responses.stream(**fields, temperature=0) as stream:
            return stream.get_final_response()

    first = ask(ASK)
    reasoning, _, call = first.output
    assert (reasoning.content[0].text, first.output_text) == ("Look it up.", "One moment.")
    assert (call.name, json.loads(call.arguments)) == ("get_weather", {"city": "Oslo"})
    assert 0 < first.usage.output_tokens_details.reasoning_tokens <= first.usage.output_tokens == 9
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "-3"}
    second = ask([*ASK, *first.output, result])
    assert (second.status, second.output_text) == ("completed", "It is cold.")
    assert second.usage.input_tokens == chat_length(server, "Look it up.")
    assert second.usage.input_tokens_details.cached_tokens >= first.usage.input_tokens - 16


@pytest.mark.parametrize("streamed", [False, True])
def test_the_anthropic_package_completes_a_tool_loop(server, messages, streamed):
    def request(history):
        """As Claude Code's: its first line differs each time."""
        texts = f"x-anthropic-billing-header: cch={len(history)};", "Be brief."
        system = [{"type": "text", "text": text, "cache_control": {"type": "ephemeral"}} for text in texts]
        return {"model": "m", "messages": history, "system": system, "tools": [TOOL], "thinking": THINKING}

    def ask(history):
        fields = {**request(history), "max_tokens": 99, "extra_body": {"temperature": 0}}
        if not streamed:
            return messages.create(**fields)
        with messages.stream(**fields) as stream:
            return stream.get_final_message()

    first = ask(ASK)
    thinking, text, call = first.content
    assert (thinking.thinking, text.text, first.stop_reason) == ("Look it up.", "One moment.", "tool_use")
    assert (call.name, call.input, first.usage.output_tokens) == ("get_weather", {"city": "Oslo"}, 9)
    assert thinking.signature
    result = {"type": "tool_result", "tool_use_id": call.id, "content": "-3"}
    history = [*ASK, {"role": "assistant", "content": first.content}, {"role": "user", "content": [result]}]
    second = ask(history)
    assert ([block.text for block in second.content], second.stop_reason) == (["It is cold."], "end_turn")
    length, cached = (
        messages.count_tokens(**request(history)).input_tokens,
        second.usage.cache_read_input_tokens,
    )
    assert second.usage.input_tokens + cached == length == chat_length(server, "Look it up.")
    assert cached >= messages.count_tokens(**request(ASK)).input_tokens - 16


def test_a_response_s_events_add_up_to_it(server):
    body = {**BODIES[RESPONSES], "temperature": 0}
    Response.model_validate(post(server, RESPONSES, body))
    with server.fault("slow"):
        sent = events(server, RESPONSES, body)
    pydantic.TypeAdapter(list[ResponseStreamEvent]).validate_python(sent)
    assert [event["sequence_number"] for event in sent] == list(range(len(sent)))
    assert (sent[0]["type"], sent[-1]["type"]) == ("response.created", "response.completed")
    output = sent[-1]["response"]["output"]
    assert [item["type"] for item in output] == ["reasoning", "message", "function_call"]
    for index, item in enumerate(output):
        added, *inner, done = (event for event in sent if event.get("output_index") == index)
        assert done["item"] == item and {event["item_id"] for event in inner} == {item["id"]}
        assert [added["item"].get(key) for key in ("id", "call_id")] == [item["id"], item.get("call_id")]
        text = item.get("arguments") or item["content"][0]["text"]
        assert "".join(event.get("delta", "") for event in inner) == text
    assert (inner[-1]["type"], inner[-1]["arguments"]) == ("response.function_call_arguments.done", text)


def test_a_message_s_events_have_anthropic_s_form(server):
    body = {**BODIES[MESSAGES], "temperature": 0, "thinking": {"type": "adaptive"}}
    Message.model_validate(post(server, MESSAGES, body), strict=True)
    with server.fault("slow"):
        sent = [event for event in events(server, MESSAGES, body) if event["type"] != "ping"]
    pydantic.TypeAdapter(list[RawMessageStreamEvent]).validate_python(sent, strict=True)
    edges = [(event["type"], event.get("index")) for event in sent if event["type"] != "content_block_delta"]
    blocks = [(f"content_block_{edge}", index) for index in range(3) for edge in ("start", "stop")]
    assert edges == [("message_start", None), *blocks, ("message_delta", None), ("message_stop", None)]


def test_allowed_tools_hold_back_the_others(responses):
    now = {"type": "function", "name": "now", "parameters": {"type": "object", "additionalProperties": False}}
    choice = {"type": "allowed_tools", "mode": "required", "tools": [{"type": "function", "name": "now"}]}
    fields = {"tools": [FUNCTION, now], "tool_choice": choice, "parallel_tool_calls": False}
    assert responses.create(model="m", input=ASK, temperature=0, **fields).output[-1].name == "now"


def test_json_and_how_a_response_ends(responses):
    fields = {"model": "m", "input": "Is it cold?", "reasoning": {"effort": "none"}}
    assert isinstance(responses.parse(**fields, text_format=Verdict).output_parsed, Verdict)
    *_, last = responses.create(**fields, max_output_tokens=1, temperature=0, stream=True)
    assert (last.type, last.response.incomplete_details.reason) == (
        "response.incomplete",
        "max_output_tokens",
    )
    assert [(item.type, item.status) for item in last.response.output] == [("message", "incomplete")]


def test_json_and_how_a_message_ends(messages):
    fields = {"model": "m", "messages": ASK, "max_tokens": 99, "extra_body": {"temperature": 0}}
    seeded = {**fields, "extra_body": {"seed": 0}}
    assert isinstance(messages.parse(**seeded, output_format=Verdict).parsed_output, Verdict)
    stopped = messages.create(**fields, stop_sequences=["moment"])  # it thinks only if it is asked to
    assert [block.text.strip() for block in stopped.content] == ["One"]
    assert (stopped.stop_reason, stopped.stop_sequence) == ("stop_sequence", "moment")
    assert messages.create(**{**fields, "max_tokens": 1}).stop_reason == "max_tokens"
    begun = [*ASK, {"role": "assistant", "content": "It is "}]
    assert messages.create(**{**fields, "messages": begun}).content[0].text == "cold."


def test_errors_come_in_each_api_s_own_form(server, responses, messages):
    fields = {"model": "m", "messages": ASK, "max_tokens": 9}
    with (
        anthropic_client(server, "wrong") as stranger,
        pytest.raises(anthropic.AuthenticationError) as raised,
    ):
        stranger.messages.create(**fields)
    assert (raised.value.body["type"], raised.value.body["error"]["type"]) == (
        "error",
        "authentication_error",
    )
    with pytest.raises(anthropic.NotFoundError, match="not_found_error"):
        messages.create(**{**fields, "model": "other"})
    with server.fault("broken"):
        with pytest.raises(anthropic.APIStatusError, match="fell off the bus"):
            list(messages.create(**fields, stream=True))
        with pytest.raises(openai.APIError, match="fell off the bus"):
            list(responses.create(model="m", input="Hi", stream=True))
    assert messages.create(**fields).content


def user_says(*parts):
    return [{"role": "user", "content": list(parts)}]


REFUSED = [
    (RESPONSES, "previous_response_id", {"previous_response_id": "resp_1"}),
    (RESPONSES, "background", {"background": True}),
    (RESPONSES, "item_reference", {"input": [{"type": "item_reference", "id": "msg_1"}]}),
    (RESPONSES, "web_search", {"tools": [FUNCTION, {"type": "web_search"}]}),
    (RESPONSES, "file_search", {"tool_choice": {"type": "file_search"}}),
    (RESPONSES, "input_file", {"input": user_says({"type": "input_file", "file_id": "f"})}),
    (RESPONSES, "logprobs", {"include": ["message.output_text.logprobs"]}),
    (RESPONSES, "'n'", {"n": 2}),
    (RESPONSES, "max_model_len", {"input": "x" * 2000, "stream": True}),
    (MESSAGES, "web_search_20250305", {"tools": [{"type": "web_search_20250305", "name": "web_search"}]}),
    (MESSAGES, "document", {"messages": user_says({"type": "document", "source": {}})}),
    (MESSAGES, "container", {"container": "c"}),
    (MESSAGES, "compact_20260112", {"context_management": {"edits": [{"type": "compact_20260112"}]}}),
    (MESSAGES, "not among the tools", {"tool_choice": {"type": "tool", "name": "other"}}),
]


@pytest.mark.parametrize(("url", "cause", "fields"), REFUSED, ids=[cause for _, cause, _ in REFUSED])
def test_what_we_cannot_do_is_refused_by_name(server, url, cause, fields):
    status, text = server.fetch(url, {**BODIES[url], **fields})
    error = json.loads(text)["error"]
    assert (status, error["type"]) == (400, "invalid_request_error") and cause in error["message"]


@pytest.mark.parametrize(("url", "body_type"), [(RESPONSES, ResponsesBody), (MESSAGES, MessagesBody)])
def test_any_value_of_any_field_is_taken_or_explained(api, url, body_type):
    values = (
        True,
        -1,
        float("nan"),
        "\ud800",
        [None],
        [[]],
        [{"type": []}],
        {"type": []},
        {"format": {"a": 1}},
    )
    refused = 0
    for name in *body_type.model_fields, "tool_choice", "metadata", "chat_template_kwargs", "stream":
        for value in values:
            try:
                reply = api.prepare(url, {**BODIES[url], name: value})
            except ValueError as error:
                refused += 1
                assert "\n" not in str(error)  # one cause, and not pydantic's whole report
            else:
                reply.receive(Update(0, parsed=Parsed()))
                json.dumps(reply.events(), allow_nan=False)
    assert refused > 50


def text(words, kind="text"):
    return {"type": kind, "text": words}


def chat_call(id_, name, arguments):
    return {"id": id_, "type": "function", "function": {"name": name, "arguments": arguments}}


IMAGE_PART = {"type": "image_url", "image_url": {"url": PICTURE}}
PATCH = {
    "type": "custom",
    "name": "patch",
    "format": {"type": "grammar", "syntax": "lark", "definition": "s: /x/"},
}
MCP = {"type": "namespace", "name": "mcp", "description": "A server.", "tools": [FUNCTION]}


def test_a_request_like_codex_s_becomes_a_chat():
    image = {"type": "input_image", "image_url": PICTURE, "detail": "auto"}
    items = [
        {"type": "message", "role": "developer", "content": [text("Rules.", "input_text")]},
        {"type": "message", "role": "user", "content": [text("Look.", "input_text"), image]},
        {
            "type": "reasoning",
            "summary": [],
            "content": [text("Hm.", "reasoning_text")],
            "encrypted_content": None,
        },
        {
            "type": "message",
            "role": "assistant",
            "phase": "commentary",
            "content": [text("So.", "output_text")],
        },
        {"type": "custom_tool_call", "call_id": "a", "name": "patch", "input": "x", "status": "completed"},
        {
            "type": "function_call",
            "call_id": "b",
            "name": "get_weather",
            "namespace": "mcp",
            "arguments": "{}",
        },
        {"type": "custom_tool_call_output", "call_id": "a", "output": "Done."},
        {"type": "function_call_output", "call_id": "b", "output": [image]},
    ]
    body = {
        "instructions": "Code.", "input": items, "tools": [PATCH, MCP], "store": False, "stream": True,
        "tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": [PATCH]},
        "reasoning": {"effort": "low", "summary": "auto"}, "include": ["reasoning.encrypted_content"],
        "prompt_cache_key": "k", "client_metadata": {"a": "b"}, "text": {"verbosity": "low"},
    }  # fmt: skip
    chat = ResponsesBody.read(body).chat_fields()
    calls = [chat_call("a", "patch", {"input": "x"}), chat_call("b", "mcp.get_weather", "{}")]
    assert chat["messages"] == [
        {"role": "system", "content": "Code."},
        {"role": "developer", "content": [text("Rules.")]},
        {"role": "user", "content": [text("Look."), IMAGE_PART]},
        {"role": "assistant", "reasoning": "Hm.", "content": "So.", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "a", "content": [text("Done.")]},
        {"role": "tool", "tool_call_id": "b", "content": [IMAGE_PART]},
    ]
    patch, weather = (tool["function"] for tool in chat["tools"])
    assert "s: /x/" in patch["description"] and weather == {"name": "mcp.get_weather", "parameters": SCHEMA}
    assert chat["tool_choice"]["allowed_tools"]["tools"] == [
        {"type": "function", "function": {"name": "patch"}}
    ]
    assert chat["reasoning_effort"] == "low"


def test_a_request_like_claude_code_s_becomes_a_chat():
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
    use = {"type": "tool_use", "id": "a", "name": "get_weather", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "a", "is_error": True, "content": [image]}
    turns = [
        {"role": "user", "content": [text("Look."), image]},
        {"role": "assistant", "content": [{"type": "thinking", "thinking": "Hm.", "signature": "s"}, use]},
        {"role": "user", "content": [result, {**text("Go on."), "cache_control": {"type": "ephemeral"}}]},
        {"role": "system", "content": "A reminder."},
    ]
    body = {
        "system": "x-anthropic-billing-header: cch=1;\nCode.", "messages": turns, "max_tokens": 32000,
        "tools": [{**TOOL, "defer_loading": True}], "tool_choice": {"type": "any"}, "metadata": {},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        "thinking": {"type": "adaptive", "display": "omitted"}, "output_config": {"effort": "high"},
    }  # fmt: skip
    chat = MessagesBody.read(body).chat_fields()
    assert chat["messages"] == [
        {"role": "system", "content": "Code."},
        {"role": "user", "content": [text("Look."), IMAGE_PART]},
        {
            "role": "assistant",
            "reasoning": "Hm.",
            "content": "",
            "tool_calls": [chat_call("a", "get_weather", {})],
        },
        {"role": "tool", "tool_call_id": "a", "content": [text("The call failed."), IMAGE_PART]},
        {"role": "user", "content": [text("Go on.")]},
        {
            "role": "system",
            "content": [text("A reminder.")],
        },  # in its place, or the cached prefix would change
    ]
    assert (chat["tools"], chat["tool_choice"], chat["reasoning_effort"]) == ([WEATHER], "required", "high")


def test_calls_of_custom_and_namespaced_tools_come_back_as_such(api):
    reply = api.prepare(RESPONSES, {"input": ASK, "tools": [PATCH, MCP]})
    calls = ToolCall(0, "a", "patch", '{"input": "x\\ny"}'), ToolCall(1, "b", "mcp.get_weather", "{}")
    reply.receive(Update(0, finish_reason="tool_calls", parsed=Parsed(calls=calls)))
    sent = pydantic.TypeAdapter(list[ResponseStreamEvent]).validate_python(reply.events())
    custom, function = sent[-1].response.output
    assert (custom.type, custom.name, custom.input) == ("custom_tool_call", "patch", "x\ny")
    assert (function.type, function.namespace, function.name) == ("function_call", "mcp", "get_weather")


@pytest.mark.parametrize("url", [CHAT, RESPONSES, MESSAGES])
def test_a_stream_stays_alive_while_a_call_is_held_back(api, url, monkeypatch):
    reply = api.prepare(url, {**BODIES.get(url, {"messages": ASK}), "stream": True})

    def events_of_a_silent_token(seconds):
        monkeypatch.setattr(completion, "KEEP_ALIVE_SECONDS", seconds)
        reply.receive(Update(0, token_ids=[5], parsed=Parsed(), is_first=not reply.num_tokens[0]))
        return reply.events()

    assert events_of_a_silent_token(1000) and not events_of_a_silent_token(1000)
    (event,) = events_of_a_silent_token(0)
    sign = event["choices"][0]["delta"] if url == CHAT else event["type"]
    assert sign == {CHAT: {"content": ""}, RESPONSES: "response.in_progress", MESSAGES: "ping"}[url]


def test_a_last_turn_with_a_call_is_not_cut_off_as_a_prefill(api):
    turn = {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "now", "input": {}}]}
    chat = [*ASK, {"role": "assistant", "tool_calls": [chat_call("a", "now", "{}")]}]
    counted = api.convert(f"{MESSAGES}/count_tokens", {"messages": [*ASK, turn]})["input_tokens"]
    assert counted == api.convert("/tokenize", {"messages": chat, "reasoning_effort": "none"})["count"]


def test_only_the_last_item_of_a_cut_response_is_incomplete(api):
    reply = api.prepare(RESPONSES, {"input": ASK})
    reply.receive(Update(0, finish_reason="length", parsed=Parsed(reasoning="Hm.", content="So")))
    sent = reply.events()
    items = [event["item"] for event in sent if event["type"] == "response.output_item.done"]
    assert [item["status"] for item in items] == ["completed", "incomplete"]
    assert items == sent[-1]["response"]["output"]


def test_other_spellings_and_unknown_hints_are_taken(api):
    form = {"type": "json_schema", "schema": SCHEMA}
    assert api.prepare(MESSAGES, {"messages": ASK, "output_format": form}).body.params.structured_outputs.json
    refusal = {"role": "assistant", "content": [{"type": "refusal", "refusal": "No."}]}
    assert ResponsesBody.read({"input": [refusal]}).chat_fields()["messages"][0]["content"] == "No."
    hints = {
        "stream_options": {"chunk_usage": True},
        "response_format": {"type": "json_object", "strict": True},
    }
    assert api.prepare(CHAT, {"messages": ASK, **hints}).body.params.structured_outputs.json_object
