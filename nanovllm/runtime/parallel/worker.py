"""The process of a rank other than 0. workers.py starts it with the arguments PIPE PARENT FOLDER.

It receives (the name of a Control method, its arguments), and calls that method. It sends "ready" when it
is about to connect, and after that only "failed": see Report in workers.py.
"""

import os
import shutil
import sys
import threading
import time
import traceback
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import NoReturn


def main() -> None:
    pipe, parent, folder = Connection(int(sys.argv[1])), int(sys.argv[2]), sys.argv[3]
    threading.Thread(target=_exit_with_parent, args=(parent, folder), daemon=True).start()
    try:
        _serve(pipe, folder)
    except BaseException as error:
        with suppress(OSError):
            message = f"{type(error).__name__}: {error}"
            pipe.send(("failed", message, traceback.format_exc(), isinstance(error, ValueError)))
    # Wait to be stopped. Exiting would break the other ranks' collectives, whose errors would hide this one.
    _exit_with_parent(parent, folder)


def _serve(pipe: Connection, folder: str) -> NoReturn:
    # These imports take seconds, so they come after the thread that watches the parent has started.
    import torch

    from nanovllm.runtime.control.control import Control
    from nanovllm.runtime.parallel.workers import connect

    rank, devices, config, checkpoint = pipe.recv()
    device = devices[rank]
    if device.type == "cuda":
        torch.cuda.set_device(device)
    pipe.send(("ready",))
    ranks = connect(folder, rank, devices)
    ranks.barrier(device)
    control = Control(config, checkpoint, device, ranks)
    ranks.barrier(device)
    while True:
        while device.type == "cuda" and not pipe.poll(1):
            # This raises if a kernel has failed. Rank 0 would otherwise wait for us in a collective.
            torch.cuda.default_stream(device).query()
        method, args = pipe.recv()
        getattr(control, method)(*args)


def _exit_with_parent(parent: int, folder: str) -> NoReturn:
    """Exit when the parent process has died.

    The pipe cannot tell us: we do not read it during a collective, and a fork of the parent keeps it open.
    """
    while os.getppid() == parent:
        time.sleep(0.2)
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(1)


if __name__ == "__main__":
    main()
