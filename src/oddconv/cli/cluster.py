"""A batch on Ray: one task per file, and one loaded model per worker process."""

import collections
import contextlib
import functools
import logging
import os
import sys
import uuid
from collections.abc import Generator, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import oddconv
from oddconv.cli.jobs import Job, Outcome, Task, run_job
from oddconv.cli.terminal import describe
from oddconv.dispatch.options import thread_count
from oddconv.io.files import optional

if TYPE_CHECKING:
    from oddconv.models import Model

_RETRIES = 3  # after a worker's death
_IN_FLIGHT = 2000
_NEWEST_TRIED = "2.61"  # of Ray
_PRIVATE_INSTANCE = {
    # Despite its name this holds on Linux too: listen on loopback, and probe no outside address to find our own.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
}


def run_on_ray(address: str, task: Task, jobs: Sequence[Job]) -> Generator[Outcome, None, None]:
    """Yield the outcomes as they come. Workers read and write the files themselves, by absolute path."""
    threads = task.threads or 1
    batch = uuid.uuid4().hex
    shared = tuple(source._replace(path=source.path.absolute()) for source in task.shared)
    task = task._replace(model=task.model.absolute(), shared=shared, threads=threads)
    with connected(address) as ray:
        if address == "local" and threads > (cpus := ray.cluster_resources()["CPU"]):
            raise ValueError(f"--threads {threads} is per worker, but Ray has only {cpus:g} CPUs here; use fewer")
        # We count the attempts: with any `max_retries` but 0, Ray retries its out-of-memory kills without end.
        remote = ray.remote(num_cpus=threads, max_retries=0)(_work).remote
        waiting = collections.deque((job, _RETRIES) for job in jobs)
        running: dict[Any, tuple[Job, int]] = {}
        while waiting or running:
            while waiting and len(running) < _IN_FLIGHT:
                job, retries = waiting.popleft()
                located = job._replace(source=job.source.absolute(), target=job.target.absolute())
                running[remote(batch, task, located)] = job, retries
            (finished,), _ = ray.wait(list(running))
            job, retries = running.pop(finished)
            try:
                outcome = ray.get(finished)._replace(job=job)
            except ray.exceptions.RayError as error:
                if retries and not isinstance(error, ray.exceptions.RayTaskError):
                    waiting.append((job, retries - 1))
                    continue
                outcome = Outcome(job, describe(getattr(error, "cause", error)))
            yield outcome


def _work(batch: str, task: Task, job: Job) -> Outcome:
    return run_job(_loaded(batch, task.model, task.threads), task, job)


@functools.lru_cache(maxsize=1)
def _loaded(batch: str, path: Path, threads: int) -> "Model":
    """The worker's cached model. `batch` is only part of the key, so that a new batch reloads a changed file."""
    with oddconv.options(threads=threads):
        return oddconv.load(path)


@contextlib.contextmanager
def connected(address: str) -> Iterator[Any]:
    """The `ray` module, attached to a cluster, or to an instance of our own for the address "local"."""
    if address == "local" and "ray" not in sys.modules:  # Ray reads these when it is imported
        os.environ.update(_PRIVATE_INSTANCE)
    ray = optional("ray", "ray", "--ray")
    if ray.is_initialized():  # by the program that called us
        yield ray
        return
    try:
        if address == "local":
            _start_private(ray)
        else:
            ray.init(address, logging_level=logging.ERROR)
        yield ray
    finally:
        ray.shutdown()


def _start_private(ray: Any) -> None:
    """Start an instance that talks to no other machine."""
    from unittest import mock

    # Neither has a public equivalent: `ray.util.get_node_ip_address` would itself probe an outside address.
    try:
        listens_outside = ray._private.ray_constants.ENABLE_RAY_CLUSTER
        node = ray._private.node.Node
        no_api_server = mock.create_autospec(node.start_api_server)
    except AttributeError as error:
        raise ImportError(
            f"oddconv cannot keep Ray {ray.__version__} on loopback ({error}); pip install 'ray<={_NEWEST_TRIED}', "
            "or start Ray yourself and give --ray its address"
        ) from error
    if listens_outside:
        raise ValueError("ray was imported too early to keep it on loopback; call ray.init yourself first")
    # Even with the dashboard and usage statistics off, Ray's API server asks three clouds' metadata services
    # where it runs, and no setting stops that. Tasks do not need the server.
    with mock.patch.object(node, "start_api_server", no_api_server):
        ray.init(
            "local",
            num_cpus=thread_count(),
            num_gpus=0,
            resources={"TPU": 0},  # finding one makes Ray ask Google's metadata service about it
            include_dashboard=False,
            object_store_memory=100 * 2**20,  # only paths and messages travel
            logging_level=logging.ERROR,
        )
