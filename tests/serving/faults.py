"""The command line, with faults that a test switches on by making a file of that name in a folder.

| File | While it exists |
|---|---|
| slow | A step takes 20 ms, so that each token gets a chunk of its own |
| gated | Each step waits for the file "permit", and takes it |
| broken | Steps raise |
| slow tokenizer | A long text waits. Each adds a line to "long texts" in any case |
| short wait for headers, short wait for reading | A new connection has that deadline, and no other |
| no limit on templates | A chat template may run for ever |
| grace over | Ends the time that requests have after SIGTERM |

Each request that reaches the engine adds a line to "submitted".

Processes are forked from one that has imported this module, which saves each of them several seconds.
"""

import asyncio
import math
import os
import resource
import socket
import sys
import time

import torch
from transformers import AutoTokenizer  # noqa: F401 (a start would import it)

from nanovllm.cli import main
from nanovllm.client.client import Client
from nanovllm.runtime.executor import Executor
from nanovllm.serving.http import connections, exchange, lanes, server
from nanovllm.text.tokenizer import Tokenizer


def run(arguments, folder, max_files):
    """Standard error goes to the file "log"."""
    torch.set_num_threads(1)
    with (folder / "log").open("a") as log:
        os.dup2(log.fileno(), sys.stderr.fileno())
    if max_files:
        resource.setrlimit(resource.RLIMIT_NOFILE, (max_files, max_files))
    add_faults(folder)
    sys.exit(main(arguments))


def add_faults(folder):
    def has(name):
        return (folder / name).exists()

    def note(name):
        with (folder / name).open("a") as notes:
            notes.write("one\n")

    def wrap(owner, name):
        """The function gets the method that it replaces as its first argument."""
        method = getattr(owner, name)
        return lambda wrapper: setattr(owner, name, lambda *args, **kw: wrapper(method, *args, **kw))

    @wrap(Executor, "forward")
    def _(forward, *args):
        if has("slow"):
            time.sleep(0.02)
        while has("gated") and not has("permit") and not has("broken"):
            time.sleep(0.002)
        if has("broken"):
            raise RuntimeError("the device fell off the bus")
        (folder / "permit").unlink(missing_ok=True)
        return forward(*args)

    @wrap(Tokenizer, "encode_batch")
    def _(encode_batch, self, texts, *args, **options):
        if len(texts[0]) > 100_000:
            note("long texts")
            while has("slow tokenizer"):
                time.sleep(0.002)
        return encode_batch(self, texts, *args, **options)

    @wrap(Client, "submit")
    def _(submit, *args, **options):
        call = submit(*args, **options)
        note("submitted")
        return call

    @wrap(connections.Connection, "connection_made")
    def _(connection_made, self, transport):
        connections.HEADER_SECONDS = 0.2 if has("short wait for headers") else 1000
        connections.UNREAD_SECONDS = 0.2 if has("short wait for reading") else 1000
        lanes.TEMPLATE_SECONDS = 0.04, math.inf if has("no limit on templates") else 0.5
        transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1 << 16)
        connection_made(self, transport)

    async def end_grace_on_cue():
        while not has("grace over"):
            await asyncio.sleep(0.005)

    server.grace_period, exchange.BODY_SECONDS = end_grace_on_cue, 1000
