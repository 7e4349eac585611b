"""A batch job on Ray: one engine an actor. Only the job writes, so a line that runs twice is written once."""

import gc
import math
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any
from unittest import mock

from xxhash import xxh3_64_intdigest

from nanovllm.client.client import Client
from nanovllm.log import logger
from nanovllm.options.engine_config import EngineConfig
from nanovllm.serving.apis.bodies import to_json
from nanovllm.serving.batch.fingerprints import model_fingerprints
from nanovllm.serving.batch.input_file import Task
from nanovllm.serving.batch.job import Job, wants_more
from nanovllm.serving.batch.output_file import Record
from nanovllm.serving.batch.replica import Replica

TURN_SECONDS = 0.25  # an actor reports this often
MAX_LOSSES = 3  # of one replica, with no record from it in between
PREFIX_STEP_CHARS = 128  # prefixes are compared in steps of this length
MAX_PREFIXES = 1 << 18  # that are remembered for a replica
SLACK = 0.2  # of an even share: how much less a replica may get, so that the others keep their prefixes


@dataclass(eq=False)
class RemoteReplica:
    """What the job knows of an actor's Replica."""

    actor: Any = None
    is_ready: bool = False
    losses: int = 0
    tasks: dict[int, Task] = field(default_factory=dict)  # by line: all that it owes a record for
    unsent: list[Task] = field(default_factory=list)
    prefixes: set[int] = field(default_factory=set)  # hashes of those that it has been given


def route(tasks: list[Task], replicas: list[RemoteReplica]) -> None:
    """Give each task to the replica that has seen its longest prefix, among those with room in their share.

    Sorting puts prompts with a prefix in common in a row, so a replica that fills up splits few families.
    """
    even = (len(tasks) + sum(len(replica.tasks) for replica in replicas)) / len(replicas)
    # SLACK is divided, since one replica may lack all that the others gain.
    share = max(math.ceil(even), int(even * (1 + SLACK / len(replicas))))
    for text, task in sorted((_prompt_text(task), task) for task in tasks):
        prefixes = [0]
        for end in range(PREFIX_STEP_CHARS, len(text) + 1, PREFIX_STEP_CHARS):
            prefixes.append(xxh3_64_intdigest(text[end - PREFIX_STEP_CHARS : end], prefixes[-1]))
        replica = max(
            (replica for replica in replicas if len(replica.tasks) < share),
            key=lambda replica: (len(replica.prefixes.intersection(prefixes[1:])), -len(replica.tasks)),
        )
        if len(replica.prefixes) > MAX_PREFIXES:
            replica.prefixes.clear()
        replica.prefixes.update(prefixes)
        replica.tasks[task.line] = task
        replica.unsent.append(task)


def _prompt_text(task: Task) -> bytes:
    try:
        return to_json(task.body.get("messages", task.body.get("prompt"))).encode()
    except ValueError:  # a NaN: the replica will say so
        return b""


class _Actor:
    def load(self, config: EngineConfig, model_name: str) -> dict[str, str]:
        """Returns the fingerprints of the model that this node has."""
        fingerprints = model_fingerprints(config)
        self._replica = Replica(Client(config), model_name)
        gc.freeze()  # as run_here() does
        return fingerprints

    def work(self, tasks: list[Task]) -> list[Record]:
        refused = self._replica.add(tasks)
        time.sleep(TURN_SECONDS)  # the engine has a thread of its own
        return refused + self._replica.collect(timeout=0)


def run_on_ray(job: Job, model_name: str, address: str, num_replicas: int) -> None:
    config = _with_absolute_paths(job.config)
    with _connected(address) as ray:
        actors = ray.remote(_Actor).options(**_resources(ray, config, num_replicas))
        replicas = [RemoteReplica() for _ in range(num_replicas)]
        pending: dict[Any, RemoteReplica] = {}  # at most one call to each
        orphans: list[Task] = []

        def start(replica: RemoteReplica) -> None:
            replica.actor = actors.remote()
            pending[replica.actor.load.remote(config, model_name)] = replica

        for replica in replicas:
            start(replica)
        ray.wait(list(pending), num_returns=len(pending))  # or the first to load would get every prefix
        while job.upcoming or orphans or any(replica.tasks for replica in replicas):
            ray.wait(list(pending))
            for call in ray.wait(list(pending), num_returns=len(pending), timeout=0)[0]:
                replica = pending.pop(call)
                try:
                    result = ray.get(call)
                except ray.exceptions.RayError as error:
                    orphans += _lose(replica, error)
                    ray.kill(replica.actor)
                    start(replica)
                    continue
                if not replica.is_ready:
                    job.use_model(result)
                    replica.is_ready = True
                    continue
                for record in result:
                    job.write(record)
                    del replica.tasks[record.line]
                    replica.losses = 0
            ready = [replica for replica in replicas if replica.is_ready]
            if any(wants_more(replica.tasks.values()) for replica in ready):
                route(orphans or job.window(len(ready)), ready)
                orphans = []
            for replica in ready:
                if replica.tasks and replica not in pending.values():
                    pending[replica.actor.work.remote(replica.unsent)], replica.unsent = replica, []


def _with_absolute_paths(config: EngineConfig) -> EngineConfig:
    """An actor has another working directory."""

    def absolute(location: Any) -> Any:
        return folder.resolve() if location and (folder := Path(location).expanduser()).exists() else location

    paths = {name: absolute(getattr(config, name)) for name in ("model", "adapter", "download_dir")}
    if "model" in (settings := config.speculative_config or {}):
        paths["speculative_config"] = {**settings, "model": absolute(settings["model"])}
    return replace(config, **paths)


def _lose(replica: RemoteReplica, error: Exception) -> list[Task]:
    """Returns the tasks that must run again."""
    cause = getattr(error, "cause", None) or error
    if not replica.is_ready and isinstance(cause, ValueError | FileNotFoundError):
        raise ValueError(str(cause)) from None  # the model or an option is wrong, and would be again
    replica.losses += 1
    if replica.losses > MAX_LOSSES:
        raise OSError(f"a replica was lost {replica.losses} times in a row, the last time to this: {cause}")
    tasks = list(replica.tasks.values())
    logger.warning("a replica was lost, and its %d requests will run again: %s", len(tasks), cause)
    replica.is_ready, replica.tasks, replica.unsent, replica.prefixes = False, {}, [], set()
    return tasks


def _resources(ray: Any, config: EngineConfig, num_replicas: int) -> dict[str, int]:
    """Ray would wait for ever for what is not there. It also gives an actor a thread for each of its CPUs."""
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]

    def fit(resource: str, each: int) -> int:
        return sum(int(node.get(resource, 0)) // each for node in nodes)

    if config.device != "cpu" and (config.device != "auto" or fit("GPU", 1)):
        size = config.tensor_parallel_size
        if fit("GPU", size) < num_replicas:
            raise ValueError(f"Ray has the GPUs for {fit('GPU', size)} replicas, not for {num_replicas}")
        return {"num_gpus": size, "num_cpus": 0}
    free = min(fit("CPU", 1), int(ray.available_resources().get("CPU", 0)))
    counts = range(1, free // num_replicas + 1)
    return {"num_cpus": max((each for each in counts if fit("CPU", each) >= num_replicas), default=0)}


@contextmanager
def _connected(address: str) -> Iterator[Any]:
    if address == "local":
        # Read when Ray is imported. Despite its name, the first keeps Ray on loopback on any system.
        os.environ.update(RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0", RAY_USAGE_STATS_ENABLED="0")
        # By default Ray lowers its workers' priority, so any other busy process would starve the engines.
        os.environ.setdefault("RAY_worker_niceness", "0")
    import ray

    try:
        if address == "local":
            # Even with the dashboard and usage statistics off, this process would start, and would ask the
            # clouds' metadata services where it is. A job does not need it.
            with mock.patch("ray._private.node.Node.start_api_server"):
                ray.init(
                    "local", include_dashboard=False, object_store_memory=512 << 20, logging_level="ERROR"
                )
        else:
            ray.init(address, logging_level="ERROR")
        yield ray
    finally:
        ray.shutdown()
