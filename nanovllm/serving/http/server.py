"""The server's process: its socket, its start and its shutdown. routes.py answers the requests."""

import asyncio
import gc
import signal
import socket
import sys
from contextlib import closing
from functools import partial
from typing import Any

import uvicorn

from nanovllm.client.client import Client
from nanovllm.log import logger
from nanovllm.options.engine_config import EngineConfig
from nanovllm.serving.http.connections import (
    ACCEPT_BATCH,
    HEADER_SECONDS,
    SPARE_CONNECTIONS,
    Connection,
    connection_limit,
)
from nanovllm.serving.http.lanes import watch_templates
from nanovllm.serving.http.routes import Service, Settings

GRACE_SECONDS = 5  # for running requests, after SIGTERM
FAREWELL_SECONDS = 2  # after that, for the clients to read their errors
BACKLOG = 2048  # connections that the kernel holds until they are accepted
SWITCH_SECONDS = 0.0005  # every torch call releases the GIL, and by default may wait 5 ms to get it back


def serve(config: EngineConfig, settings: Settings) -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))  # uvicorn passes it on, once it has shut down
    with _bind(settings.host, settings.port) as listener, closing(Client(config)) as client:
        limit = connection_limit(settings.max_queue + 2 * SPARE_CONNECTIONS)
        protocol: Any = partial(Connection, limit, {})
        options = uvicorn.Config(
            Service(client, settings, limit - SPARE_CONNECTIONS).app(),
            loop="asyncio",
            http=protocol,
            ws="none",
            backlog=ACCEPT_BATCH,
            log_level="warning",
            # Longer than clients keep an idle connection, or one could be closed just as it is used again.
            timeout_keep_alive=HEADER_SECONDS,
        )
        watch_templates()
        sys.setswitchinterval(SWITCH_SECONDS)
        gc.freeze()  # a full collection would walk all of torch and transformers, and stall the GPU
        _Server(options).run([listener])


class _Server(uvicorn.Server):
    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        for listener in sockets or ():
            listener.listen(BACKLOG)  # asyncio has one number for this and for ACCEPT_BATCH
            host, port, *_ = listener.getsockname()
            logger.info("serving at http://%s:%d/v1", f"[{host}]" if ":" in host else host, port)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        ending = asyncio.create_task(self._end_requests())
        await super().shutdown(sockets)
        ending.cancel()

    async def _end_requests(self) -> None:
        await grace_period()
        for task in self.server_state.tasks:
            task.cancel()  # its Exchange tells the client
        await asyncio.sleep(FAREWELL_SECONDS)
        for connection in list(self.server_state.connections):
            if isinstance(connection, Connection):
                connection.drop()


async def grace_period() -> None:
    await asyncio.sleep(GRACE_SECONDS)


def _bind(host: str, port: int) -> socket.socket:
    """Before the model loads, so that a port in use is found at once. It listens only when all is ready."""
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except OSError as error:
        raise OSError(f"cannot listen on {host}:{port}: {error.strerror}") from None
    return listener
