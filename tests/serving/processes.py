"""Real processes of the command line, on loopback."""

import json
import multiprocessing
import os
import re
import select
import shutil
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.request
from contextlib import contextmanager
from pathlib import Path

ROOT = Path(__file__).parents[2]
RELEASED = ROOT / "tests" / "released"  # files as releases wrote them: add to these, but change none
CPU = ["--device", "cpu", "--num-kvcache-blocks", "256"]
PATIENCE = 300  # seconds, for any event. Only a test that fails waits this long
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def start(*args, env=None, **options):
    """As a user starts it, in a new interpreter."""
    environment = {**os.environ, "OMP_NUM_THREADS": "1", **(env or {})}
    return subprocess.Popen(
        [sys.executable, "-m", "nanovllm", *map(str, args)], cwd=ROOT, env=environment, **options
    )


@contextmanager
def running(folder, *args, max_files=None):
    """A process with the switches of faults.py and its log in `folder`. It is killed at the end."""
    from tests.serving import faults

    context = multiprocessing.get_context("forkserver")
    # The second is found only if the working directory is the root, which a test may have changed.
    context.set_forkserver_preload(["nanovllm.client.client", faults.__name__])
    (folder / "log").write_text("")
    process = context.Process(target=faults.run, args=(list(map(str, args)), folder, max_files))
    process.start()
    try:
        yield process
    finally:
        process.kill()
        process.join()


def wait_for(condition):
    deadline = time.monotonic() + PATIENCE
    while not (value := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.005)
    return value


def permit_step(folder):
    """For a process whose steps are "gated". Returns once the step has begun."""
    (folder / "permit").touch()
    wait_for(lambda: not (folder / "permit").exists())


def talking_model(folder):
    """A random model, whose every token depends on all before it, with the scripted model's tokenizer."""
    from tests import scripted, support

    scripted.save(folder / "scripted")
    support.tiny_model(folder / "model", "Llama", vocab_size=scripted.VOCAB)
    for name in "tokenizer.json", "tokenizer_config.json":
        shutil.copy(folder / "scripted" / name, folder / "model")
    return folder / "model"


class Server:
    def __init__(self, process, folder, key):
        self.process, self.folder, self.key = process, folder, key

        def announced():
            assert process.is_alive(), self.log()
            return re.search(r"serving at (http://127.0.0.1:(\d+))/v1", self.log())

        match = wait_for(announced)
        self.url, self.port = match[1], int(match[2])
        self.first_metrics = self.metrics()

    def log(self):
        return (self.folder / "log").read_text()

    def client(self, key=None):
        import openai

        http = openai.DefaultHttpxClient(trust_env=False)
        return openai.OpenAI(
            base_url=f"{self.url}/v1", api_key=key or self.key or "none", max_retries=0, http_client=http
        )

    def fetch(self, path, body=None):
        """(status, text). `body` is bytes, an iterator of them, or a dict."""
        data = json.dumps(body).encode() if isinstance(body, dict) else body
        request = urllib.request.Request(self.url + path, data, {"Authorization": f"Bearer {self.key}"})
        try:
            response = _DIRECT.open(request, timeout=PATIENCE)
        except urllib.error.HTTPError as error:
            response = error
        with response:
            return response.status, response.read().decode()

    def connect(self):
        return socket.create_connection(("127.0.0.1", self.port), timeout=PATIENCE)

    def send(self, body, length=None, path="/v1/completions"):
        """A request whose reply is left unread, on a connection to use in a `with`."""
        data, connection = json.dumps(body), self.connect()
        head = f"POST {path} HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {self.key}\r\n"
        connection.sendall(f"{head}Content-Length: {length or len(data)}\r\n\r\n{data}".encode())
        return connection

    def submit(self, body):
        """As `send`, but it returns only once the engine has the request, or the server has refused it."""
        before, sent = count_lines(self.folder / "submitted"), self.send(body)
        replies = select.poll()
        replies.register(sent, select.POLLIN)
        wait_for(lambda: replies.poll(1) or count_lines(self.folder / "submitted") > before)
        return sent

    def stats(self):
        return json.loads(self.fetch("/health")[1])

    def metrics(self):
        """By (name, *labels)."""
        from prometheus_client.parser import text_string_to_metric_families

        families = text_string_to_metric_families(self.fetch("/metrics")[1])
        return {(s.name, *s.labels.values()): s.value for family in families for s in family.samples}

    def wait_until_idle(self):
        def idle():
            stats = self.stats()
            return (stats["running"], stats["waiting"], stats["free_blocks"]) == (0, 0, stats["total_blocks"])

        wait_for(idle)

    def permit_step(self):
        permit_step(self.folder)

    @contextmanager
    def fault(self, name):
        """faults.py lists the names."""
        (self.folder / name).touch()
        try:
            yield
        finally:
            (self.folder / name).unlink()


@contextmanager
def serving(model, folder, *flags, key=None, max_files=None):
    flags = "--port", 0, *CPU, *flags, *(["--api-key", key] if key else [])
    with running(folder, "serve", model, *flags, max_files=max_files) as process:
        yield Server(process, folder, key)


def write_lines(path, entries):
    path.write_text("".join(json.dumps(entry, ensure_ascii=False) + "\n" for entry in entries), "utf-8")
    return path


def read_records(path):
    text = path.read_bytes()
    assert text.endswith(b"\n")
    return [json.loads(line) for line in text.splitlines()]


def texts_of(path):
    """By custom_id, each of which must be there once."""
    records = read_records(path)
    choices = {record["custom_id"]: record["response"]["body"]["choices"][0] for record in records}
    assert len(choices) == len(records)
    return {
        name: each["message"]["content"] if "message" in each else each["text"]
        for name, each in choices.items()
    }


def key_paths(value, path=()):
    """Where each key stands in a JSON value. The entries of a list count as one."""
    if isinstance(value, list):
        return {found for each in value for found in key_paths(each, path)}
    children = value.items() if isinstance(value, dict) else ()
    return {path} | {found for key, child in children for found in key_paths(child, (*path, key))}


def count_lines(path):
    return path.read_bytes().count(b"\n") if path.exists() else 0
