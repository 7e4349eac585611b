"""The protocol, its limits and its failures, against a server process. The openai package's models, which
are generated from OpenAI's specification, judge the shape of replies."""

import json
import math
from contextlib import ExitStack

import openai
import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from nanovllm.serving.apis.bodies import CHAT, COMPLETIONS, MAX_BODY_BYTES, Defaults
from nanovllm.text.messages import plain_message
from tests import scripted
from tests.serving.processes import serving, wait_for

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # openai's word on /v1/completions
HI = [{"role": "user", "content": "hi"}]
ENDLESS = {"prompt": ".", "max_tokens": 1000}  # the scripted model follows a dot with a dot


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return scripted.save(tmp_path_factory.mktemp("scripted"))


@pytest.fixture(scope="module")
def shared(model, tmp_path_factory):
    flags = "--served-model-name", "m", "--max-num-seqs", 4, "--max-queue", 8, "--dtype", "float16"
    with serving(model, tmp_path_factory.mktemp("server"), *flags, key="sesame") as server:
        yield server


@pytest.fixture
def server(shared):
    yield shared
    shared.wait_until_idle()


@pytest.fixture
def client(server):
    with server.client() as client:
        yield client


def reply(server, url, **body):
    status, text = server.fetch(url, body)
    assert status == 200, text
    value = json.loads(text, parse_constant=pytest.fail)
    (ChatCompletion if url == CHAT else Completion).model_validate(value, strict=True)
    return value


def events(server, url, **body):
    status, text = server.fetch(url, {**body, "stream": True})
    *parts, done, rest = text.split("\n\n")
    assert (status, done, rest) == (200, "data: [DONE]", "")
    return [json.loads(part.removeprefix("data: "), parse_constant=pytest.fail) for part in parts]


def test_a_chat_has_one_bos_and_runs_to_eos(server):
    answer = reply(server, CHAT, messages=HI, temperature=None, max_tokens=None, return_token_ids=True)
    (choice,) = answer["choices"]
    assert (choice["message"]["content"], choice["finish_reason"]) == ("abcdefgh", "stop")
    assert choice["token_ids"] == scripted.ids("ab", "cd", "ef", "gh", "</s>")
    assert answer["model"] == "m"
    prompt_ids = scripted.ids("<s>", "user:", "▁", "hi\n>")
    assert answer["prompt_token_ids"] == prompt_ids
    assert events(server, CHAT, messages=HI, return_token_ids=True)[0]["prompt_token_ids"] == prompt_ids
    choices = reply(server, COMPLETIONS, prompt=[">", "2"], return_token_ids=True)["choices"]
    assert [each["prompt_token_ids"] for each in choices] == [scripted.ids("<s>", each) for each in ">2"]
    assert answer["usage"]["prompt_tokens"] == 1 + len("user: hi\n>")


def test_absent_fields_come_from_generation_config(server):
    hot = {"prompt": ">", "temperature": 100, "max_tokens": 4, "seed": 1}
    assert reply(server, COMPLETIONS, **hot)["choices"][0]["text"] == "abcdefgh"  # its top_k is 1
    assert reply(server, COMPLETIONS, **hot, top_k=0)["choices"][0]["text"] != "abcdefgh"


def test_template_kwargs_and_characters_split_over_tokens(server):
    with server.fault("slow"):
        chunks = events(server, CHAT, messages=HI, chat_template_kwargs={"opening": "1"})
    deltas = [ChatCompletionChunk.model_validate(chunk, strict=True).choices[0].delta for chunk in chunks]
    assert "".join(delta.content for delta in deltas) == "😀中 big world"
    assert [delta.role for delta in deltas] == ["assistant"] + [None] * (len(deltas) - 1)


def test_a_lone_client_gets_each_token_before_the_next_exists(server, client):
    with server.fault("gated"):
        stream = client.completions.create(model="m", prompt=">", stream=True)
        server.permit_step()
        for piece in "ab", "cd", "ef":
            server.permit_step()  # a step's token is collected after the next step's launch
            assert next(stream).choices[0].text == piece
    assert "".join(chunk.choices[0].text for chunk in stream) == "gh"


@pytest.mark.parametrize(
    ("fields", "text", "reason"),
    [
        ({"stop": "bcde"}, "a", "stop"),
        ({"stop": "bcde", "max_tokens": 2}, "abcd", "length"),
        ({"stop": ["d", "c"]}, "ab", "stop"),
        ({"stop": ["b", "g"], "min_tokens": 1}, "abcdef", "stop"),
        ({"max_tokens": 9, "max_completion_tokens": 1}, "ab", "length"),
        ({"echo": True, "stop": ">"}, ">abcdefgh", "stop"),
        ({"echo": True, "max_tokens": 0}, ">", "length"),
        ({"ignore_eos": True, "max_tokens": 6, "skip_special_tokens": False}, "abcdefgh</s> again", "length"),
    ],
)
def test_streamed_and_plain_replies_agree(server, fields, text, reason):
    (choice,) = reply(server, COMPLETIONS, prompt=">", **fields)["choices"]
    assert (choice["text"], choice["finish_reason"]) == (text, reason)
    with server.fault("slow"):
        parts = [chunk["choices"][0] for chunk in events(server, COMPLETIONS, prompt=">", **fields)]
    assert "".join(part["text"] for part in parts) == text
    assert [part["finish_reason"] for part in parts] == [None] * (len(parts) - 1) + [reason]


def test_usage_ends_a_stream_and_counts_a_prompt_once(server):
    body = {"messages": HI, "n": 2, "max_tokens": 3}
    *chunks, last = events(server, CHAT, **body, stream_options={"include_usage": True})
    assert last["choices"] == [] and all(chunk["usage"] is None for chunk in chunks)
    assert last["usage"] == reply(server, CHAT, **body)["usage"]
    assert [last["usage"][f"{name}_tokens"] for name in ("prompt", "completion", "total")] == [11, 6, 17]
    ends = [
        (c["index"], c["finish_reason"]) for chunk in chunks for c in chunk["choices"] if c["finish_reason"]
    ]
    assert sorted(ends) == [(0, "length"), (1, "length")]


def test_lists_of_prompts_and_of_ids(client):
    for prompt in [">", "2"], [scripted.ids(">"), scripted.ids("2")]:
        choices = client.completions.create(model="m", prompt=prompt, n=2).choices
        assert [(c.index, c.text) for c in choices] == list(enumerate(["abcdefgh", "abcdefgh", "3", "3"]))
    answer = client.completions.create(model="m", prompt=scripted.ids("x", "▁big"), echo=True)
    assert answer.choices[0].text == "x big world"


def test_the_openai_package_reads_embeddings(client):
    reply = client.embeddings.create(model="", input=["x>", [scripted.ID["ab"]]])
    # This model's last state is its last token, one-hot.
    assert [each.embedding.index(pytest.approx(1)) for each in reply.data] == scripted.ids(">", "ab")
    assert reply.usage.total_tokens == 4


def test_logprobs_spell_every_byte(server):
    body = {"messages": HI, "chat_template_kwargs": {"opening": "1"}, "logprobs": True, "top_logprobs": 2}
    entries = reply(server, CHAT, **body)["choices"][0]["logprobs"]["content"]
    assert bytes(byte for entry in entries for byte in entry["bytes"]).decode() == "😀中 big<note> world</s>"
    assert [top["token"] for top in entries[0]["top_logprobs"]] == ["bytes:\\xf0", "."]
    streamed = [chunk["choices"][0]["logprobs"]["content"] for chunk in events(server, CHAT, **body)[1:]]
    assert [entry for part in streamed for entry in part] == entries


def test_echo_scores_the_prompt_too(server):
    body = {"prompt": "x>", "echo": True, "logprobs": 1, "max_tokens": 2, "prompt_logprobs": 0}
    (choice,) = json.loads(server.fetch(COMPLETIONS, body)[1])["choices"]
    scores = choice["logprobs"]
    assert (scores["tokens"], scores["text_offset"]) == (["<s>", "x", ">", "ab", "cd"], [0, 0, 1, 2, 4])
    assert scores["token_logprobs"][0] is None and scores["top_logprobs"][0] is None
    assert all(map(math.isfinite, scores["token_logprobs"][1:]))
    assert list(scores["top_logprobs"][1]) == [".", "x"]
    entry = {"logprob": scores["token_logprobs"][1], "rank": 2, "decoded_token": "x"}
    assert choice["prompt_logprobs"][:2] == [None, {str(scripted.ids("x")[0]): entry}]


@pytest.mark.parametrize("prompt", ["x<note>y>", "<s>x<note>y>"])
def test_offsets_point_into_an_echo_that_spells_special_tokens(server, prompt):
    body = {"prompt": prompt, "echo": True, "logprobs": 0, "max_tokens": 1}
    (choice,) = json.loads(server.fetch(COMPLETIONS, body)[1])["choices"]
    assert choice["text"] == prompt + "ab"
    tokens, offsets = choice["logprobs"]["tokens"], choice["logprobs"]["text_offset"]
    assert offsets == [0, *map(choice["text"].rindex, tokens[1:])]


def test_a_template_never_sees_a_null_field():
    message = {"role": "assistant", "content": "hi"}
    assert plain_message({**message, "tool_calls": None}) == message


def test_a_default_does_not_double_max_completion_tokens():
    filled = Defaults({"max_tokens": 9, "top_p": 0.5}).fill({"max_completion_tokens": 2})
    assert filled == {"max_completion_tokens": 2, "top_p": 0.5}


def test_fields_that_change_nothing_are_taken(server):
    extras = {"user": "u", "logit_bias": {}, "tools": [], "response_format": {"type": "text"}, "audio": None}
    extras |= {"verbosity": "low", "priority": 0, "request_id": "r", "include_reasoning": True}
    messages = [{"role": "developer", "content": "hi"}]
    answer = reply(server, CHAT, messages=messages, stop=[], logprobs=False, **extras)
    assert answer["usage"]["prompt_tokens"] == 1 + len("system: hi\n>")


def test_a_prompt_may_be_cut_to_what_fits(server):
    answer = reply(server, COMPLETIONS, prompt="x" * 2000 + ">", truncate_prompt_tokens=-1, max_tokens=1)
    assert answer["choices"][0]["text"] == "ab" and answer["usage"]["prompt_tokens"] == 1023


IMAGE = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]
REFUSED = {
    "max_model_len": (COMPLETIONS, {"prompt": "x" * 1024}),
    "leave no room": (COMPLETIONS, {"prompt": "x" * 1024, "stream": True}),
    "characters": (CHAT, {"messages": [{"role": "user", "content": "x" * 300_000}], "stream": True}),
    "takes only text": (CHAT, {"messages": IMAGE}),
    "surrogate": (CHAT, {"messages": [{"role": "user", "content": "\ud800"}]}),
    "messages": (CHAT, {}),
    "'prompt' is not supported at this URL": (CHAT, {"prompt": "x"}),
    "prompt 1": (COMPLETIONS, {"prompt": [[1], [scripted.VOCAB]]}),
    "no tokens": (COMPLETIONS, {"prompt": []}),
    "temperature": (COMPLETIONS, {"prompt": "x", "temperature": math.nan}),
    "n must be at most 128": (COMPLETIONS, {"prompt": "x", "n": 129}),
    "times n": (COMPLETIONS, {"prompt": ["x"] * 9, "n": 128}),
    "max-queue": (COMPLETIONS, {"prompt": "x", "n": 9}),
    "stop: Value should have at most 64": (COMPLETIONS, {"prompt": "x", "stop": ["x"] * 65}),
    "stop[0]: String should have at most 1024": (COMPLETIONS, {"prompt": "x", "stop": "x" * 1025}),
    "logprobs must be at most 20": (COMPLETIONS, {"prompt": "x", "logprobs": 21}),
    "log-probabilities": (COMPLETIONS, {"prompt": ["x" * 999] * 2, "n": 128, "prompt_logprobs": 20}),
    "top_logprobs": (CHAT, {"messages": HI, "top_logprobs": 2}),
    "logit_bias": (CHAT, {"messages": HI, "logit_bias": {"five": 1}}),
    "tools": (CHAT, {"messages": HI, "tools": [{"type": "function"}]}),
    "response_format": (CHAT, {"messages": HI, "response_format": {"type": "json_schema"}}),
    "priority": (CHAT, {"messages": HI, "priority": 1}),
    "temprature": (CHAT, {"messages": HI, "temprature": 0}),
    "chat_template": (CHAT, {"messages": HI, "chat_template_kwargs": {"chat_template": "x"}}),
    "'chat_template' is not supported": (CHAT, {"messages": HI, "chat_template": "/a/file"}),
    "not valid JSON": (CHAT, b"{"),
    "JSON object": (CHAT, b"[1]"),
    "utf-8": (CHAT, b'{"user": "\xff"}'),
    "nested": (CHAT, b'{"user":' + b"[" * 64 + b"]" * 64 + b"}"),
    "nested more": (CHAT, b"[" * 100_000),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_a_bad_request_gets_400_and_its_cause(server, cause):
    status, text = server.fetch(*REFUSED[cause])
    error = json.loads(text)["error"]
    assert (status, error["type"]) == (400, "invalid_request_error")
    assert cause in error["message"] and error.keys() == {"message", "type", "param", "code"}


def test_no_value_of_any_field_is_a_server_error(server):
    fields = "model messages prompt stream stream_options echo logprobs top_logprobs stop seed n max_tokens"
    fields += " chat_template_kwargs stop_token_ids top_k min_tokens truncate_prompt_tokens presence_penalty"
    fields += " temperature repetition_penalty prompt_logprobs tools tool_choice response_format best_of"
    fields += " reasoning_effort add_special_tokens continue_final_message structured_outputs"
    values = True, -1, 10**400, 1e308, 1e-320, "\ud800", [None], [[]], [{"role": "user"}], {"tokenize": 1}
    for url, base in (CHAT, {"messages": HI}), (COMPLETIONS, {"prompt": ">"}):
        for name in fields.split():
            for value in values:
                status, text = server.fetch(url, {**base, "max_tokens": 2, name: value})
                assert status in (200, 400, 404), (name, value, text)
    assert server.stats()["status"] == "ok"


def test_a_body_too_large_is_refused_unread(server):
    with server.send({}, length=MAX_BODY_BYTES + 1) as connection:
        assert connection.recv(100).startswith(b"HTTP/1.1 413")
    with server.connect() as connection:  # with no Content-Length
        head = f"POST {CHAT} HTTP/1.1\r\nHost: x\r\nx-api-key: sesame\r\nTransfer-Encoding: chunked\r\n\r\n"
        connection.sendall(f"{head}{MAX_BODY_BYTES + 1:x}\r\n{' ' * (MAX_BODY_BYTES + 1)}".encode())
        assert connection.recv(100).startswith(b"HTTP/1.1 413")


def test_the_key_guards_v1_alone(server, client):
    assert [model.id for model in client.models.list()] == ["m"] == [client.models.retrieve("m").id]
    with server.client("wrong") as stranger:
        for ask in stranger.models.list, lambda: stranger.completions.create(model="m", prompt="x"):
            with pytest.raises(openai.AuthenticationError):
                ask()
        assert stranger.get(f"{server.url}/health", cast_to=object)["status"] == "ok"
    with pytest.raises(openai.NotFoundError, match="'m'"):
        client.completions.create(model="other", prompt="x")
    for path, status in ("/v1/moderations", 404), (CHAT, 405):
        answer = server.fetch(path)
        assert answer[0] == status and json.loads(answer[1])["error"]["message"]


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_is_cancelled(server, stream):
    def step_until(running, waiting):
        """The engine learns of arrivals and departures between two steps."""
        while (stats := server.stats())["running"] != running or stats["waiting"] != waiting:
            server.permit_step()

    before = server.metrics()["nanovllm_requests_total", "cancelled"]
    with server.fault("gated"), ExitStack() as clients:
        for n, rows in (3, 3), (1, 4):  # one request never gets every row
            clients.enter_context(server.submit({**ENDLESS, "n": n, "stream": stream}))
            step_until(running=rows, waiting=0)
        with server.submit({**ENDLESS, "n": 4, "stream": stream}):
            step_until(running=4, waiting=4)
            status, text = server.fetch(COMPLETIONS, ENDLESS)
            assert (status, json.loads(text)["error"]["code"]) == (429, "queue_full")
        step_until(running=4, waiting=0)
        clients.close()
        wait_for(lambda: server.metrics()["nanovllm_requests_total", "cancelled"] == before + 8)
        generated = server.stats()["generated_tokens"]
    server.wait_until_idle()
    assert server.stats()["generated_tokens"] - generated <= 3 * 4  # of the steps that had begun


def test_nan_logits_fail_that_request_alone(server):
    status, text = server.fetch(COMPLETIONS, {"prompt": [">", "4"], "logprobs": 1})
    assert status == 500 and "bfloat16" in json.loads(text)["error"]["message"]
    assert "bfloat16" in events(server, COMPLETIONS, prompt="4", logprobs=1)[-1]["error"]["message"]
    assert server.stats()["status"] == "ok"


def test_an_engine_failure_ends_streams_and_fails_health_until_it_works_again(server, client):
    with server.fault("gated"):
        stream = client.completions.create(model="m", **ENDLESS, stream=True)
        server.permit_step()
        server.permit_step()
        next(stream)
        with server.fault("broken"):
            with pytest.raises(openai.APIError, match="fell off the bus"):
                list(stream)
            assert server.fetch(COMPLETIONS, ENDLESS)[0] == 500
    assert server.fetch("/health")[0] == 503
    assert reply(server, COMPLETIONS, prompt=">")["choices"][0]["text"] == "abcdefgh"
    assert server.fetch("/health")[0] == 200


def test_metrics_count_requests_and_tokens(server):
    before = server.metrics()
    reply(server, COMPLETIONS, prompt=">", n=2)
    change = {key: value - before[key] for key, value in server.metrics().items()}
    assert change["nanovllm_generated_tokens_total",] == 10
    assert change["nanovllm_requests_total", "stop"] == 2
    assert change["nanovllm_time_to_first_token_seconds_count",] == 2


def test_labelled_counters_start_at_zero(server):
    first = server.first_metrics
    assert first["nanovllm_requests_total", "error"] == first["nanovllm_refused_total", "429"] == 0
    assert [server.fetch(*args)[0] for args in (["/none"], ["/health", {}])] == [404, 405]
    reply(server, COMPLETIONS, prompt=">")
    assert server.metrics().keys() == first.keys()
