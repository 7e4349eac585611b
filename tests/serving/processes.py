"""Real processes of the command line, on loopback. Run as a module, it is the command line with faults."""

import asyncio
import json
import os
import re
import resource
import shutil
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.request
from contextlib import closing, contextmanager
from pathlib import Path

ROOT = Path(__file__).parents[2]
RELEASED = ROOT / "tests" / "released"  # files as releases wrote them: add to these, but change none
CPU = ["--device", "cpu", "--num-kvcache-blocks", "256"]
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def start(*args, faults=None, env=None, **options):
    """Steps are slow, or broken, while the folder `faults` holds a file named "slow", or "broken"."""
    module = __name__ if faults else "nanovllm"
    environment = {**os.environ, "OMP_NUM_THREADS": "1", "FAULTS": str(faults), **(env or {})}
    return subprocess.Popen(
        [sys.executable, "-m", module, *map(str, args)], cwd=ROOT, env=environment, **options
    )


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.005)
    return value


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
            assert process.poll() is None, self.log()
            return re.search(r"serving at (http://127.0.0.1:(\d+))/v1", self.log())

        match = wait_for(announced)
        self.url, self.port = match[1], int(match[2])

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
            response = _DIRECT.open(request, timeout=120)
        except urllib.error.HTTPError as error:
            response = error
        with response:
            return response.status, response.read().decode()

    def connect(self):
        return socket.create_connection(("127.0.0.1", self.port), timeout=60)

    def send(self, body, length=None, path="/v1/completions"):
        """A request whose reply is left unread, on a connection to use in a `with`."""
        data, connection = json.dumps(body), self.connect()
        head = f"POST {path} HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {self.key}\r\n"
        connection.sendall(f"{head}Content-Length: {length or len(data)}\r\n\r\n{data}".encode())
        return closing(connection)

    def stats(self):
        return json.loads(self.fetch("/health")[1])

    def count_requests(self):
        stats = self.stats()
        return stats["running"] + stats["waiting"]

    def metrics(self):
        """By (name, *labels)."""
        from prometheus_client.parser import text_string_to_metric_families

        families = text_string_to_metric_families(self.fetch("/metrics")[1])
        return {(s.name, *s.labels.values()): s.value for family in families for s in family.samples}

    def wait_until_idle(self):
        def idle():
            stats = self.stats()
            return (stats["running"], stats["waiting"], stats["free_blocks"]) == (0, 0, stats["total_blocks"])

        wait_for(idle, 30)

    def permit_step(self):
        """Returns once the step has begun."""
        (self.folder / "permit").touch()
        wait_for(lambda: not (self.folder / "permit").exists())

    @contextmanager
    def fault(self, name):
        """While this lasts, steps are "slow", or "broken", or "gated": each waits for a `permit_step()`.

        With "slow tokenizer", a long text waits. With "impatient", new connections have short deadlines.
        """
        (self.folder / name).touch()
        try:
            yield
        finally:
            (self.folder / name).unlink()


@contextmanager
def serving(model, folder, *flags, key=None, faults=False, env=None):
    with (folder / "log").open("w") as log:
        process = start(
            "serve", model, "--port", 0, *CPU, *flags, *(["--api-key", key] if key else []),
            faults=folder if faults else None, stderr=log, env=env,
        )  # fmt: skip
    try:
        yield Server(process, folder, key)
    finally:
        process.kill()
        process.wait()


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


if __name__ == "__main__":
    from nanovllm.cli import main
    from nanovllm.client.client import Client
    from nanovllm.runtime.executor import Executor
    from nanovllm.serving.http import connections, server
    from nanovllm.text.tokenizer import Tokenizer

    forward, faults = Executor.forward, Path(os.environ["FAULTS"])

    def faulty_forward(self, plan):
        if (faults / "broken").exists():
            raise RuntimeError("the device fell off the bus")
        if (faults / "slow").exists():
            time.sleep(0.05)
        if (faults / "gated").exists():
            wait_for(lambda: (faults / "permit").exists() or not (faults / "gated").exists())
            (faults / "permit").unlink(missing_ok=True)
        return forward(self, plan)

    encode_batch, connection_made = Tokenizer.encode_batch, connections.Connection.connection_made

    def noted_encode_batch(self, texts, *args, **options):
        if len(texts[0]) > 100_000:
            with (faults / "long texts").open("a") as notes:
                notes.write("one\n")
            wait_for(lambda: not (faults / "slow tokenizer").exists())
        return encode_batch(self, texts, *args, **options)

    def connection_made_with_deadlines(self, transport):
        seconds = 0.2 if (faults / "impatient").exists() else 60
        connections.HEADER_SECONDS = connections.UNREAD_SECONDS = seconds
        transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1 << 16)
        connection_made(self, transport)

    submit = Client.submit

    def noted_submit(self, *args, **options):
        call = submit(self, *args, **options)
        with (faults / "submitted").open("a") as notes:
            notes.write("one\n")
        return call

    async def end_grace_on_cue():
        while not (faults / "grace over").exists():
            await asyncio.sleep(0.005)

    Executor.forward, Client.submit = faulty_forward, noted_submit
    Tokenizer.encode_batch = noted_encode_batch
    connections.Connection.connection_made = connection_made_with_deadlines
    if files := int(os.environ.get("MAX_FILES", 0)):
        resource.setrlimit(resource.RLIMIT_NOFILE, (files, files))
    server.grace_period = end_grace_on_cue
    sys.exit(main())
