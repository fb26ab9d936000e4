"""The same job on Ray Data. Workers write shards themselves and never talk to each other; only keys come back."""

import logging
import math
import pickle
import socket
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager, redirect_stdout
from functools import partial
from typing import Any, TypeVar

import pyarrow
import ray
import ray.data
import torch

from latentsmith.data.buckets import Buckets
from latentsmith.data.dataset import Unit
from latentsmith.errors import LatentsmithError, explain_os_errors
from latentsmith.precompute.scanning import Found, scan
from latentsmith.precompute.work import Outcome, Task, Work
from latentsmith.runtime.devices import choose_dtype, explain_out_of_memory
from latentsmith.store.entries import content_key
from latentsmith.store.index import Index

SCAN_ITEMS = 1024  # Files in one scanning task. A tar is a task by itself.
MAX_ENTRIES = 2048  # In one encoding task, unless one tar has more.
TASKS_PER_WORKER = 4  # So that a slow worker holds up little.
Piece = TypeVar("Piece")


class _Encoder:
    """Lives in one actor, which keeps its network between tasks."""

    def __init__(self, work: Work, device: str) -> None:
        self._work, self._encoder = work, work.encoder(torch.device(device))
        self._is_checked = False

    def __call__(self, tasks: list[Task]) -> list[Outcome]:
        if not self._is_checked and self._work.find_shelf().name != self._work.shelf.name:
            raise LatentsmithError("its copy of the model differs from this machine's.")
        self._is_checked = True
        # A task that is run again, after its worker was lost, finds that worker's commits by their tag.
        tag = content_key([key for task in tasks for key, _ in task.wanted])[:12]
        with closing(Index(self._work.shelf, tag)) as done:
            kept = [Outcome(key) for task in tasks for key, _ in task.wanted if key in done]
            rest = [task._replace(wanted=[each for each in task.wanted if each.key not in done]) for task in tasks]
        with explain_out_of_memory("encoding", "Try a lower --resolution, or --dtype bfloat16."):
            return kept + list(self._work.run([self._encoder], rest, tag))


def _answer(function: Callable[[Any], Any], batch: dict[str, Any]) -> dict[str, list[bytes]]:
    """Run on a worker. A user's mistake travels back as a value, so that it arrives without Ray's traceback."""
    answers = []
    for payload in batch["payload"]:
        try:
            with explain_os_errors("reach the source or the store"):
                answers.append(pickle.dumps(list(function(pickle.loads(payload)))))
        except LatentsmithError as error:
            answers.append(pickle.dumps(LatentsmithError(f"On the worker {socket.gethostname()}: {error}")))
    return {"payload": answers}


class _Actor:
    def __init__(self, work: Work, device: str, threads: int) -> None:
        torch.set_num_threads(threads)
        self._encoder = _Encoder(work, device)

    def __call__(self, batch: dict[str, Any]) -> dict[str, list[bytes]]:
        return _answer(self._encoder, batch)


class RayExecutor:
    def __init__(self, half_dtype: torch.dtype, device: str | None, dtype: str | None, workers: int | None) -> None:
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]
        gpus, cpus = (int(sum(node.get(name, 0) for node in nodes)) for name in ("GPU", "CPU"))
        if device not in (None, "cpu", "cuda"):
            raise LatentsmithError(f"With --ray, --device is cpu or cuda, not {device!r}. Ray assigns the GPUs.")
        self._device = device or ("cuda" if gpus else "cpu")
        self.dtype = choose_dtype(dtype, torch.device(self._device), half_dtype)
        # Each CPU worker holds a whole network, so there is one to a node and not one to a core.
        self._workers = workers or (gpus if self._device == "cuda" else min(max(len(nodes), 2), cpus))
        if not 0 < self._workers <= (room := gpus if self._device == "cuda" else cpus):
            raise LatentsmithError(
                f"The Ray cluster has room for {room} {self._device} workers. Add nodes, or lower --workers."
            )
        hosts = [node for node in nodes if self._device == "cpu" or node.get("GPU")]
        shares = (
            node["CPU"] // (node["GPU"] if self._device == "cuda" else math.ceil(self._workers / len(hosts)))
            for node in hosts
        )
        self._cpus = int(min(shares))

    def scan(self, units: Iterable[tuple[int, Unit]], buckets: Buckets) -> Iterator[Found]:
        groups = _grouped(units, lambda pair: SCAN_ITEMS if pair[1].is_large else len(pair[1].items), SCAN_ITEMS)
        return _map(groups, partial(_answer, partial(scan, buckets=buckets)), num_cpus=1)

    def encode(self, work: Work, tasks: Iterable[Task], count: int) -> Iterator[Outcome]:
        size = min(math.ceil(count / self._workers / TASKS_PER_WORKER), MAX_ENTRIES)
        return _map(
            _grouped(tasks, lambda task: len(task.wanted), size),
            _Actor,
            fn_constructor_args=(work, self._device, max(self._cpus, 1)),
            compute=ray.data.ActorPoolStrategy(size=min(self._workers, max(count, 1)), max_tasks_in_flight_per_actor=1),
            num_cpus=self._cpus,
            num_gpus=int(self._device == "cuda"),
        )


def _grouped(pieces: Iterable[Piece], weigh: Callable[[Piece], int], size: int) -> Iterator[list[Piece]]:
    group: list[Piece] = []
    weight = 0
    for piece in pieces:
        group.append(piece)
        if (weight := weight + weigh(piece)) >= size:
            yield group
            group, weight = [], 0
    if group:
        yield group


def _map(payloads: Iterable[Any], function: Any, **options: Any) -> Iterator[Any]:
    """One block for each payload, held in Ray's object store and not in this process."""

    def block(payload: Any) -> Any:
        return ray.put(pyarrow.table({"payload": pyarrow.array([pickle.dumps(payload)], pyarrow.large_binary())}))

    if blocks := [block(payload) for payload in payloads]:
        mapped = ray.data.from_arrow_refs(blocks).map_batches(function, batch_size=None, **options)
        for row in mapped.iter_rows():
            if isinstance(answer := pickle.loads(row["payload"]), LatentsmithError):
                raise answer
            yield from answer


@contextmanager
def connect(
    address: str, half_dtype: torch.dtype, device: str | None, dtype: str | None, workers: int | None
) -> Iterator[RayExecutor]:
    """Join a running cluster. A connection that the caller already has is used, and left open."""
    if address == "local" or "://" in address:
        raise LatentsmithError("--ray takes auto, or the HOST:PORT of a running cluster. Run this on one of its nodes.")
    if is_ours := not ray.is_initialized():
        try:
            _check_listening(address)
            ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
        except (OSError, RuntimeError, ValueError) as error:
            raise LatentsmithError(
                f"Cannot join the Ray cluster at {address}: {error}. `ray start --head` starts one."
            ) from error
    context, logger = ray.data.DataContext.get_current(), logging.getLogger("ray.data")
    before = context.enable_progress_bars, logger.level
    context.enable_progress_bars = False
    logger.setLevel(logging.ERROR)
    try:
        with redirect_stdout(sys.stderr):  # Ray prints news of lost workers, which must stay out of --json.
            yield RayExecutor(half_dtype, device, dtype, workers)
    finally:
        context.enable_progress_bars = before[0]
        logger.setLevel(before[1])
        if is_ours:
            ray.shutdown()


def _check_listening(address: str) -> None:
    """Ray would try a wrong address for minutes."""
    if address != "auto":
        host, _, port = address.rpartition(":")
        if not port.isdecimal():
            raise ValueError("the address has no port")
        socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
