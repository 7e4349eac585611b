"""One of ranks 1 and up: `python -m nanovllm.runtime.parallel.worker PIPE PARENT FOLDER`, started by workers.py.

It reports "ready" when it is about to connect, and after that only "failed": see Report in workers.py.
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
    threading.Thread(target=_follow, args=(parent, folder), daemon=True).start()
    try:
        _serve(pipe, folder)
    except BaseException as error:
        with suppress(OSError):
            pipe.send(("failed", f"{type(error).__name__}: {error}", traceback.format_exc()))
    # Wait to be stopped. Leaving would break the others' collectives, and their errors would hide this one.
    _follow(parent, folder)


def _serve(pipe: Connection, folder: str) -> NoReturn:
    # These take seconds, during which the parent must already be watched.
    import torch

    from nanovllm.runtime.build import build_runner
    from nanovllm.runtime.parallel.workers import connect

    rank, devices, config, checkpoint = pipe.recv()
    device = devices[rank]
    if device.type == "cuda":
        torch.cuda.set_device(device)
    pipe.send(("ready",))
    ranks = connect(folder, rank, devices)
    runner = build_runner(config, checkpoint, device, ranks)
    ranks.barrier(device)
    while True:
        while device.type == "cuda" and not pipe.poll(1):
            torch.cuda.default_stream(device).query()  # raises if a kernel has failed: rank 0 waits for it
        runner.launch(pipe.recv())


def _follow(parent: int, folder: str) -> NoReturn:
    """The pipe cannot tell us of the parent's death while we sit in a collective, or if it had forked."""
    while os.getppid() == parent:
        time.sleep(0.2)
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(1)


if __name__ == "__main__":
    main()
