"""run-batch on a private Ray, and how it shares out the lines."""

import ipaddress
import os
import random
import subprocess
import sys
from collections import Counter
from contextlib import suppress

import psutil

from nanovllm.cli import main
from nanovllm.serving.apis.bodies import COMPLETIONS
from nanovllm.serving.batch.input_file import Task
from nanovllm.serving.batch.on_ray import RemoteReplica, route
from tests.serving.processes import (
    CPU,
    PATIENCE,
    ROOT,
    count_lines,
    talking_model,
    texts_of,
    wait_for,
    write_lines,
)

# The command line with a small window, so that it answers the first lines before it has read the last.
MAIN_WITH_SMALL_WINDOW = """
import sys
from unittest import mock
from nanovllm.cli import main

with mock.patch("nanovllm.serving.batch.job.WINDOW_LINES", 16):
    sys.exit(main())
"""


# On a busy machine, Ray would give up on processes that are only slow, or kill them to free memory.
PATIENT_RAY = {
    "RAY_worker_register_timeout_seconds": str(PATIENCE),
    "RAY_agent_register_timeout_ms": str(1000 * PATIENCE),
    "RAY_health_check_timeout_ms": str(1000 * PATIENCE),
    "RAY_memory_monitor_refresh_ms": "0",
}


def tasks_of(families, first_line=0):
    """All open alike, and then with their family's own text."""
    prompts = ["Be kind. " * 40 + f"document {family}. " * 40 + str(i) for i, family in enumerate(families)]
    random.Random(0).shuffle(prompts)
    return [Task(i, "", i, 1, COMPLETIONS, {"prompt": each}) for i, each in enumerate(prompts, first_line)]


def families_of(replica):
    return Counter(task.body["prompt"].split("document ")[1][0] for task in replica.tasks.values())


def test_a_prefix_stays_on_one_replica_where_balance_allows():
    replicas = [RemoteReplica() for _ in range(4)]
    route(tasks_of("abcdefgh" * 10), replicas)
    assert sum(len(replica.tasks) for replica in replicas) == 80 and max(len(r.tasks) for r in replicas) <= 21
    assert (
        sum(len(families_of(replica)) for replica in replicas) <= 8 + 3
    )  # a split where each replica fills up

    before = [families_of(replica).keys() for replica in replicas]
    for replica in replicas:
        replica.tasks.clear()
    route(tasks_of("aceh" * 10, 80), replicas)
    assert (
        sum(n for replica, had in zip(replicas, before) for f, n in families_of(replica).items() if f in had)
        >= 36
    )


def test_one_prefix_does_not_leave_replicas_idle():
    replicas = [RemoteReplica() for _ in range(16)]
    route(tasks_of("a" * 1600), replicas)
    assert min(len(replica.tasks) for replica in replicas) >= 80


def test_a_killed_actor_s_lines_run_again_and_are_written_once(tmp_path):
    """Half of the input is held back until after the kill, so the job always has work for the dead actor."""
    lines = [
        {"custom_id": i, "prompt": f"line {i}", "max_tokens": 20, "ignore_eos": True} for i in range(160)
    ]
    source, alone, shared = write_lines(tmp_path / "in", lines), tmp_path / "alone", tmp_path / "shared"
    command = ["run-batch", str(talking_model(tmp_path)), "--seed", "3", *CPU]
    assert main([*command, "-i", str(source), "-o", str(alone)]) == 0

    flags = "-i", "/dev/stdin", "-o", shared, "--ray", "local", "--replicas", "2", "--max-num-seqs", "1"
    encoded = source.read_bytes().splitlines(keepends=True)
    with (tmp_path / "log").open("w") as log:
        job = subprocess.Popen(
            [sys.executable, "-c", MAIN_WITH_SMALL_WINDOW, *command, *flags],
            cwd=ROOT, env={**os.environ, **PATIENT_RAY, "OMP_NUM_THREADS": "1", "HOME": str(tmp_path)},
            stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, stderr=log,
        )  # fmt: skip
    try:
        # The job reads two windows ahead for each replica, 64 lines, and more only after it has answers.
        job.stdin.write(b"".join(encoded[:80]))
        job.stdin.flush()
        wait_for(lambda: count_lines(shared) or job.poll() is not None)
        assert job.poll() is None, (tmp_path / "log").read_text()
        priorities, commands, addresses = [], [], []
        for process in psutil.Process(job.pid).children(recursive=True):
            with suppress(psutil.Error):  # it is ending
                commands.append(" ".join(process.cmdline()))
                if commands[-1].startswith("ray::_Actor") and not priorities:
                    priorities.append(process.nice())
                    process.kill()
                else:
                    addresses += [
                        end.ip for c in process.net_connections() for end in (c.laddr, c.raddr) if end
                    ]
        job.communicate(b"".join(encoded[80:]), timeout=PATIENCE)
        assert job.returncode == 0, (tmp_path / "log").read_text()
    finally:
        job.kill()
    assert priorities == [os.nice(0)] and "a replica was lost" in (tmp_path / "log").read_text()
    assert texts_of(shared) == texts_of(alone) and count_lines(shared) == len(lines)
    assert addresses and all(ipaddress.ip_address(ip.removeprefix("::ffff:")).is_loopback for ip in addresses)
    assert not any("dashboard/dashboard.py" in command for command in commands)
