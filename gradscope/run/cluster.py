"""Steps computed by a pool of Ray actors, and given back in row order."""

import copy
import math
import os
import time
from collections.abc import Iterator, Mapping
from typing import Any

from gradscope.base.errors import GradscopeError
from gradscope.base.options import Options
from gradscope.base.progress import Reporter
from gradscope.run.connection import connected, import_ray
from gradscope.run.identity import identity
from gradscope.run.job import BatchResult, Job
from gradscope.run.loop import Steps
from gradscope.run.worker import Assignment, Worker
from gradscope.store.target import Stopped

_RETRIES = 3
_DEFAULT_CORES = 4
_SLOTS = 2  # batches handed to a worker at once, so that it never waits for the next
_AHEAD = 3  # batches for each worker that may lie between being handed out and being written
_OVERDUE_SECONDS = 10.0
_SILENT_SECONDS = 120.0


def check(model: object, options: Options) -> None:
    """Refuse what cannot work, before any time is spent."""
    if not isinstance(model, str | os.PathLike):
        raise GradscopeError(
            "each Ray worker loads the model from its file, so a live model cannot be used.\n"
            "Save it with model.save('model.keras'), and pass that path."
        )
    import_ray(options["ray"])


def cluster_steps(job: Job, arguments: Mapping[str, object], start: int) -> Steps[BatchResult]:
    """The steps from this position on. Each worker takes its batches through the job's loop."""
    setup, options = job.setup, job.setup.options
    starts = range(start, len(setup.data), job.batch_size)
    if not starts:
        return
    same = identity(setup, arguments)
    portable = Options({**options, "progress": None, "batch_size": job.batch_size})
    assignment = Assignment(type(job), *setup.given, arguments, portable, os.getcwd(), same)
    with connected(options["ray"], options["workers"]) as ray:
        count, cores, gpus = shares([n["Resources"] for n in ray.nodes() if n["Alive"]], options)
        count = min(count, len(starts))
        setup.progress.note(f"Starting Ray workers: {count}, with {cores} of the cores each.")
        actor = ray.remote(
            num_cpus=cores, num_gpus=gpus, max_restarts=_RETRIES, max_task_retries=_RETRIES
        )(Worker)
        shared = _share(ray, assignment)
        workers = [actor.remote(cores) for _ in range(count)]
        try:
            for outcome in _in_order(ray, workers, shared, starts, setup.progress):
                if isinstance(outcome, GradscopeError):
                    raise outcome
                steps, log = outcome
                setup.data.log.merge(log)
                # The arrays are views of Ray's memory, which the result must outlive.
                for first, stop, out in copy.deepcopy(steps):
                    yield first, stop, out
                    setup.progress.advance(stop - first)
        except ray.exceptions.RayTaskError as error:
            raise error.cause from error
        except ray.exceptions.RayError as error:
            raise Stopped.of(
                "Ray lost a worker, and could not replace it ({}).\nIf memory ran out, use "
                "fewer {--workers=} or a smaller {--batch-size=}. GRADSCOPE_DEBUG=1 shows the "
                "workers' logs.",
                type(error).__name__,
            ) from error
        finally:
            for worker in workers:
                ray.kill(worker)


def shares(nodes: list[dict[str, float]], options: Options) -> tuple[int, int, float]:
    """How many workers to start on these nodes, and the cores and GPUs of each."""
    nodes = [node for node in nodes if node.get("CPU", 0) >= 1]
    nodes = [node for node in nodes if node.get("GPU")] or nodes
    if not nodes:
        raise Stopped("the Ray cluster has no cores.\nAdd a node with `ray start --address ...`.")
    sizes = [int(node["CPU"]) for node in nodes]
    gpus = [int(node.get("GPU", 0)) for node in nodes]
    usual = sum(gpus) or sum(size // min(_DEFAULT_CORES, *sizes) for size in sizes)
    count = min(options["workers"] or usual, sum(sizes))
    each_gpu = math.ceil(count / sum(gpus)) if sum(gpus) else count

    def room(cores: int) -> int:
        places = zip(sizes, gpus, strict=True)
        return sum(min(size // cores, max(gpu, 1) * each_gpu) for size, gpu in places)

    cores = next((n for n in range(max(sizes), 1, -1) if room(n) >= count), 1)
    return min(count, room(cores)), cores, 1 / each_gpu if sum(gpus) else 0


def _share(ray: Any, assignment: Assignment) -> Any:
    try:
        return ray.put(assignment)
    except Exception as error:
        raise GradscopeError(
            "the data or an option cannot be sent to Ray workers.\n"
            "Pass the data as NumPy arrays or as a file, and the loss by name."
        ) from error


def _in_order(
    ray: Any, workers: list[Any], shared: Any, starts: range, progress: Reporter
) -> Iterator[Any]:
    """Each batch's outcome, exactly once. The pool gives a batch to whichever worker is free."""
    pool = ray.util.ActorPool(workers * _SLOTS)
    ahead = _AHEAD * len(workers)
    unsent: Iterator[int] = iter(starts)
    awaited: set[int] = set()
    arrived: dict[int, Any] = {}

    def send(position: int) -> None:
        awaited.add(position)
        # In a list, the assignment is left for the worker to fetch, which it does once.
        pool.submit(lambda worker, start: worker.step.remote([shared], start), position)

    for position in starts:
        while len(awaited) + len(arrived) < ahead and (more := next(unsent, None)) is not None:
            send(more)
        since = time.monotonic()
        while position not in arrived:
            try:
                start, outcome = pool.get_next_unordered(timeout=_OVERDUE_SECONDS)
            except TimeoutError:
                # Ray holds a worker's batches for as long as it has no node to run it on.
                if pool.has_free():
                    for overdue in sorted(awaited):
                        send(overdue)
                elif time.monotonic() - since > _SILENT_SECONDS:
                    progress.note("No worker has answered yet: `ray status` shows any that wait.")
                continue
            if start in awaited:
                awaited.remove(start)
                arrived[start] = outcome
        yield arrived.pop(position)
