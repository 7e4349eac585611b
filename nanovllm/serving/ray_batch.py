"""A batch job on Ray: one engine an actor. Only the job writes, so a line that runs twice is written once."""

import gc
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any
from unittest import mock

from xxhash import xxh3_64_intdigest

from nanovllm.config import EngineConfig
from nanovllm.log import logger
from nanovllm.serving.batch import Job, Replica, wants_more
from nanovllm.serving.batch_files import Record, Task
from nanovllm.serving.protocol import to_json

TURN_SECONDS = 0.25  # an actor reports this often
MAX_LOSSES = 3  # of one replica, with no record from it in between
MARK_CHARS = 128  # prefixes are compared in steps of this length
MAX_MARKS = 1 << 18  # that are remembered for a replica
SLACK = 0.2  # of an even share: how much less a replica may get, so that the others keep their prefixes


@dataclass(eq=False)
class Place:
    """The job's view of a replica."""

    actor: Any = None
    is_ready: bool = False
    losses: int = 0
    tasks: dict[int, Task] = field(default_factory=dict)  # by line: all that it owes a record for
    unsent: list[Task] = field(default_factory=list)
    marks: set[int] = field(default_factory=set)  # hashes of the prefixes that it has been given


def route(tasks: list[Task], places: list[Place]) -> None:
    """Give each task to the place that has seen its longest prefix, among those with room in their share.

    Sorting puts prompts with a prefix in common in a row, so a place that fills up splits few families.
    """
    even = (len(tasks) + sum(len(place.tasks) for place in places)) / len(places)
    share = max(math.ceil(even), int(even * (1 + SLACK / len(places))))  # one may lack all that others gain
    for text, task in sorted((_prompt_text(task), task) for task in tasks):
        marks = [0]
        for end in range(MARK_CHARS, len(text) + 1, MARK_CHARS):
            marks.append(xxh3_64_intdigest(text[end - MARK_CHARS : end], marks[-1]))
        place = max(
            (place for place in places if len(place.tasks) < share),
            key=lambda place: (len(place.marks.intersection(marks[1:])), -len(place.tasks)),
        )
        if len(place.marks) > MAX_MARKS:
            place.marks.clear()
        place.marks.update(marks)
        place.tasks[task.line] = task
        place.unsent.append(task)


def _prompt_text(task: Task) -> bytes:
    try:
        return to_json(task.body.get("messages", task.body.get("prompt"))).encode()
    except ValueError:  # a NaN: the replica will say so
        return b""


class _Actor:
    def load(self, config: EngineConfig, model_name: str) -> list[Record]:
        self._replica = Replica.load(config, model_name)
        gc.freeze()  # as frozen_heap() does
        return []

    def work(self, tasks: list[Task]) -> list[Record]:
        return self._replica.work(tasks, TURN_SECONDS)


def run_on_ray(config: EngineConfig, model_name: str, address: str, num_replicas: int, job: Job) -> None:
    if (folder := Path(config.model).expanduser()).exists():  # an actor has another working directory
        config = replace(config, model=folder.resolve())
    with _connected(address) as ray:
        actors = ray.remote(_Actor).options(**_resources(ray, config, num_replicas))
        places = [Place() for _ in range(num_replicas)]
        pending: dict[Any, Place] = {}  # at most one call to each
        orphans: list[Task] = []

        def start(place: Place) -> None:
            place.actor = actors.remote()
            pending[place.actor.load.remote(config, model_name)] = place

        for place in places:
            start(place)
        ray.wait(list(pending), num_returns=len(pending))  # or the first to load would get every prefix
        while job.upcoming or orphans or any(place.tasks for place in places):
            ray.wait(list(pending))
            for call in ray.wait(list(pending), num_returns=len(pending), timeout=0)[0]:
                place = pending.pop(call)
                try:
                    records = ray.get(call)
                except ray.exceptions.RayError as error:
                    orphans += _lose(place, error)
                    ray.kill(place.actor)
                    start(place)
                    continue
                place.is_ready = True
                for record in records:
                    job.write(record)
                    del place.tasks[record.line]
                    place.losses = 0
            ready = [place for place in places if place.is_ready]
            if any(wants_more(len(p.tasks), sum(task.size for task in p.tasks.values())) for p in ready):
                route(orphans or job.window(len(ready)), ready)
                orphans = []
            for place in ready:
                if place.tasks and place not in pending.values():
                    pending[place.actor.work.remote(place.unsent)], place.unsent = place, []


def _lose(place: Place, error: Exception) -> list[Task]:
    """Returns the tasks that must run again."""
    cause = getattr(error, "cause", None) or error
    if not place.is_ready and isinstance(cause, ValueError | FileNotFoundError):
        raise ValueError(str(cause)) from None  # the model or an option is wrong, and would be again
    place.losses += 1
    if place.losses > MAX_LOSSES:
        raise OSError(f"a replica was lost {place.losses} times in a row, the last time to this: {cause}")
    tasks = list(place.tasks.values())
    logger.warning("a replica was lost, and its %d requests will run again: %s", len(tasks), cause)
    place.is_ready, place.tasks, place.unsent, place.marks = False, {}, [], set()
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
