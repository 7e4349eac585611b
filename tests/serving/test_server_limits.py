"""No client may keep the server from answering the others. One server process, with 256 file descriptors."""

import json
import time
from contextlib import ExitStack
from http.client import HTTPConnection, HTTPResponse
from types import SimpleNamespace

import openai
import psutil
import pytest
from starlette.exceptions import HTTPException

from nanovllm.serving.apis.bodies import CHAT, COMPLETIONS, MAX_CONTAINERS, parse_object
from nanovllm.serving.http import replies
from nanovllm.serving.http.capacity import MAX_HELD_BYTES, Capacity, Ticket
from tests import scripted
from tests.serving.processes import PATIENCE, count_lines, serving, wait_for

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # openai's word on /v1/completions
LOOP = "{% for i in range(99999) %}{% for j in range(99999) %}{% endfor %}{% endfor %}"
LOOPING = {"messages": [{"role": "user", "content": "loop"}]}
LONG = {"prompt": "x" * 200_000, "truncate_prompt_tokens": 8, "max_tokens": 1}
ORIGIN = "http://localhost:3000"
MAX_QUEUE = 300


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    model = scripted.save(tmp_path_factory.mktemp("looping"))
    template = "{% if messages[0].content == 'loop' %}" + LOOP + "{% endif %}" + scripted.TEMPLATE
    (model / "chat_template.jinja").write_text(template)
    flags = ["--served-model-name", "m", "--max-num-seqs", 16, "--max-queue", MAX_QUEUE]
    flags += ["--allowed-origins", ORIGIN + "/", "--max-num-batched-tokens", 64]
    folder = tmp_path_factory.mktemp("server")
    with serving(model, folder, *flags, key="sesame", max_files=256) as server:
        yield server


@pytest.fixture
def server(shared):
    yield shared
    assert "Traceback" not in shared.log()


def check_others_are_served(server):
    status, text = server.fetch(CHAT, {"messages": [{"role": "user", "content": "hi"}], "max_tokens": 2})
    assert status == 200 and json.loads(text)["choices"][0]["message"]["content"] == "abcd"
    assert server.stats()["status"] == "ok"


def read_reply(connection):
    response = HTTPResponse(connection)
    response.begin()
    return response.status, json.load(response)


def test_long_prompts_are_counted_and_not_tokenized_once_their_clients_leave(server):
    notes, everything = server.folder / "long texts", {"prompt": [">"] * 3, "n": MAX_QUEUE // 3}
    with server.fault("slow tokenizer"):
        with ExitStack() as clients:
            clients.enter_context(server.send({**LONG, "prompt": [LONG["prompt"]] * 3}))
            wait_for(notes.exists)
            for _ in range(13):
                clients.enter_context(server.send(LONG))
            check_others_are_served(server)
            assert server.fetch(COMPLETIONS, everything)[0] == 429
        wait_for(lambda: server.fetch(COMPLETIONS, {**everything, "max_tokens": 1})[0] == 200)
    assert server.fetch(COMPLETIONS, LONG)[0] == 200
    assert count_lines(notes) == 2  # the text that had begun, and the last one


def test_memory_comes_back_after_large_bodies(server):
    def memory():
        """Without the pages of libraries, which are read as their code is first used."""
        info = psutil.Process(server.process.pid).memory_info()
        return info.rss - info.shared

    check_others_are_served(server)  # a first request makes caches that stay
    before = memory()
    status, text = server.fetch(COMPLETIONS, b'{"prompt":[' + b"[]," * 2_700_000 + b"[]]}")
    assert status == 400 and "arrays and objects" in text
    assert server.fetch(COMPLETIONS, {**LONG, "prompt": [LONG["prompt"]] * 4})[0] == 200
    wait_for(lambda: memory() < before + (30 << 20))


def test_brackets_inside_strings_are_not_counted():
    value = {"a": "\\", "b": '"[{' * MAX_CONTAINERS}
    assert parse_object(json.dumps(value)) == value
    with pytest.raises(ValueError, match="arrays and objects"):
        parse_object(json.dumps({**value, "c": [{}] * MAX_CONTAINERS}))


@pytest.mark.parametrize("sent", ["nothing", "half a body"])
def test_idle_connections_cannot_take_all_file_descriptors(server, sent):
    with ExitStack() as clients:
        for _ in range(300):
            clients.enter_context(server.connect() if sent == "nothing" else server.send({}, length=9))
        check_others_are_served(server)
    assert len(server.log()) < 2000


def test_requests_leave_file_descriptors_for_health(server):
    with server.fault("gated"), ExitStack() as clients:
        *_, last = (clients.enter_context(server.submit({"prompt": ">"})) for _ in range(250))
        status, reply = read_reply(last)
        assert status == 429 and "ulimit" in reply["error"]["message"]
        assert server.stats()["status"] == "ok"
    server.wait_until_idle()


@pytest.mark.parametrize(
    "earlier", [b"", b"GET /health HTTP/1.1\r\nHost: x\r\n\r\n"], ids=["first", "second"]
)
def test_a_client_that_never_ends_its_headers_is_dropped(server, earlier):
    with (
        server.fault("short wait for headers"),
        server.connect() as connection,
        pytest.raises(ConnectionError),
    ):
        connection.sendall(earlier + b"GET /health HTTP/1.1\r\nName: ")
        for _ in range(10_000):  # fewer bytes than h11 allows, and none of them starts the wait again
            time.sleep(0.02)
            connection.sendall(b"x")


def test_a_client_that_does_not_read_is_dropped(server):
    before = server.metrics()["nanovllm_requests_total", "cancelled"]
    body = {"prompt": ".", "max_tokens": 1000, "n": 16, "logprobs": 20, "stream": True}
    with server.fault("short wait for reading"), server.send(body):
        wait_for(lambda: server.metrics()["nanovllm_requests_total", "cancelled"] > before)
    server.wait_until_idle()


@pytest.mark.parametrize(
    "large",
    [{"prompt": ".", "n": 64, "max_tokens": 1000}, {"prompt": "x" * 1000, "max_tokens": 1}],
    ids=["every row", "every token of 16 steps"],
)
def test_a_small_request_takes_its_own_steps_beside_a_large_one(server, large):
    with server.fault("gated"), server.submit(large), ExitStack() as clients:
        server.permit_step()
        small = clients.enter_context(server.submit({"prompt": ">", "max_tokens": 2}))
        for _ in range(4):  # one may be planned already. Its result is read when the next has been launched
            server.permit_step()
        status, reply = read_reply(small)
        assert status == 200 and reply["choices"][0]["text"] == "abcd"
    server.wait_until_idle()


def test_more_choices_than_rows_all_come_back_in_order(server):
    status, text = server.fetch(
        COMPLETIONS, {"prompt": [".", "."], "n": 128, "max_tokens": 4, "logprobs": 20}
    )
    choices = json.loads(text)["choices"]
    assert status == 200 and [(each["index"], each["text"]) for each in choices] == [
        (i, "....") for i in range(256)
    ]


def test_generated_logprobs_are_limited(server):
    body = {"prompt": [".", "."], "n": 128, "max_tokens": 1000, "logprobs": 20}
    status, text = server.fetch(COMPLETIONS, body)
    assert status == 400 and "log-probabilities" in text


def test_streams_in_the_queue_do_not_slow_those_that_run():
    replier = replies.Replier(SimpleNamespace(limits=SimpleNamespace(max_num_seqs=251)), None, None)
    for count, seconds in (1, 0), (251, 0.5), (8000, 0.5):
        replier._num_streamed = count
        assert replier._interval() == seconds


def test_json_in_pieces_is_the_same_json():
    choice = {"text": "é", "logprobs": {"tokens": [{"a": [i]} for i in range(200)], "top": []}, "delta": {}}
    value = {"choices": [choice, None, choice], "usage": {1: 2}}
    assert replies.encode_in_pieces(value) == replies.encode(value)


def test_only_small_requests_are_taken_while_memory_is_full():
    capacity = Capacity(8, 8, 1 << 30, lambda: None)
    waiting, holder = Ticket(capacity), Ticket(capacity)
    holder.hold_bytes(MAX_HELD_BYTES + 1)
    waiting.expect_bytes(1000)
    with pytest.raises(HTTPException, match="429"):
        waiting.expect_bytes(1 << 20)
    holder.close()
    waiting.expect_bytes(1 << 20)


def test_a_template_that_loops_fails_its_own_request_alone(server):
    with server.send(LOOPING, path=CHAT) as connection:
        with ExitStack() as others:
            for _ in range(8):
                others.enter_context(server.send(LOOPING, path=CHAT))
            check_others_are_served(server)
        status, reply = read_reply(connection)
    assert status == 400 and "did not end" in reply["error"]["message"]


def test_a_browser_may_call_from_the_allowed_origin_only(server):
    def ask(method, origin, **headers):
        connection = HTTPConnection("127.0.0.1", server.port)
        connection.request(method, CHAT, headers={"Origin": origin, **headers})
        with connection.getresponse() as response:
            connection.close()
            return response.status, response.headers["Access-Control-Allow-Origin"]

    preflight = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
    assert ask("OPTIONS", ORIGIN, **preflight) == (200, ORIGIN)
    assert ask("OPTIONS", "http://localhost:3001", **preflight) == (400, None)
    assert ask("POST", ORIGIN) == (401, ORIGIN)
    simple = {"Content-Type": "text/plain"}  # a browser sends this without a preflight
    for origin in (
        "http://localhost:3001",
        "null",
        server.url,
    ):  # after DNS rebinding, a page has the server's own
        assert ask("POST", origin, **simple) == (403, None)


def test_an_unknown_route_is_told_the_routes(server):
    for path, status in ("/v1/files", 404), ("/chat/completions", 404), (CHAT, 405):
        answer, text = server.fetch(path)
        assert answer == status
        message = json.loads(text)["error"]["message"]
        assert (
            f"no route GET {path}." in message and f"POST {CHAT}," in message and "GET /v1/models," in message
        )


def test_sigterm_lets_short_requests_end_and_tells_the_others(server):
    """This ends the server, so it comes last."""

    def has_stopped_listening():
        return all(each.status != "LISTEN" for each in psutil.Process(server.process.pid).net_connections())

    with ExitStack() as stack:
        client = stack.enter_context(server.client())
        stack.enter_context(server.fault("no limit on templates"))
        stack.enter_context(server.connect())
        half_sent = stack.enter_context(server.send({}, length=9))
        looping = [stack.enter_context(server.send(LOOPING, path=CHAT)) for _ in range(2)]
        with server.fault("gated"):
            long = client.completions.create(model="m", prompt=".", max_tokens=1000, stream=True)
            short = client.completions.create(model="m", prompt=".", max_tokens=2, stream=True)
            server.process.terminate()
            wait_for(has_stopped_listening)
            for _ in range(4):  # one may be planned already, and the last is read after the next launch
                server.permit_step()
            assert "".join(chunk.choices[0].text for chunk in short) == ".."
            (server.folder / "grace over").touch()
            with pytest.raises(openai.APIError, match="shutting down"):
                list(long)
        for status, reply in map(read_reply, [half_sent, *looping]):
            assert (status, reply["error"]["message"]) == (503, "the server is shutting down")
        server.process.join(PATIENCE)
        assert server.process.exitcode == 0
