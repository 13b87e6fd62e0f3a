"""Runs tasks on a Dask cluster: one at a time on each worker, with all of its threads."""

import contextlib
import functools
import importlib.metadata
import json
import os
import queue
import time
import uuid
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from pathlib import Path
from typing import Any, ClassVar

import cloudpickle
import distributed
import torch

from voxboost.blocks.workers import Report, Resident, Result, Task, Value
from voxboost.core import files
from voxboost.core.messages import cause

_TURN = {"voxboost": 1}  # a resource of which each worker has one
_CONNECTING_SECONDS = 10
_POLL_SECONDS = 1
_REPORTS_A_SECOND = 20  # from all workers together
_RETRIES = 1  # after an error. Dask itself repeats the tasks of a lost worker.
# Dask would move tasks between its threads, and each would start its own team and keep its own working memory.
_thread = ThreadPoolExecutor(1, "voxboost")


@contextlib.contextmanager
def client_of(scheduler: Any) -> Iterator[Any]:
    if isinstance(scheduler, distributed.Client):
        if scheduler.asynchronous or scheduler.status != "running":
            raise ValueError("the scheduler's Client must be open, and not asynchronous")
        yield scheduler
        return
    address, place = _place_of(scheduler)
    try:
        client = distributed.Client(**place, timeout=_CONNECTING_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise ValueError(f"cannot reach a Dask scheduler at {address}: {cause(error)}") from None
    try:
        yield client
    finally:
        client.close()


def _place_of(scheduler: Any) -> tuple[str, dict[str, Any]]:
    """For messages, and as `Client` takes it."""
    if isinstance(scheduler, distributed.deploy.Cluster):
        return scheduler.scheduler_address, {"address": scheduler}
    if not isinstance(scheduler, (str, os.PathLike)):
        raise TypeError(f"scheduler must be a dask.distributed.Client or an address, not {type(scheduler).__name__}")
    if not (address := os.fspath(scheduler)):
        raise ValueError("the scheduler's address is empty")
    if not address.endswith(".json") and not os.path.isfile(address):
        return address, {"address": address}
    end = time.monotonic() + _CONNECTING_SECONDS  # a scheduler may be starting, but Dask would wait for ever
    while not _names_a_scheduler(address):
        if time.monotonic() > end:
            raise ValueError(f"there is no scheduler file {address}, or it holds no address")
        time.sleep(_POLL_SECONDS / 4)
    return address, {"scheduler_file": address}


def _names_a_scheduler(file: str) -> bool:
    with contextlib.suppress(OSError, ValueError, TypeError, KeyError):
        return isinstance(json.loads(Path(file).read_bytes())["address"], str)
    return False


class _Model(distributed.WorkerPlugin):
    """Dask gives a plugin to each worker, and to those that join or restart later."""

    arrived: ClassVar[dict[str, bytes]] = {}

    def __init__(self, name: str, model: object) -> None:
        try:
            self.name, self._pickled = name, cloudpickle.dumps(model)
        except Exception as error:
            advice = "save it, and give its file to a Segmenter"
            raise ValueError(f"the model cannot be sent to the workers ({cause(error)}): {advice}") from None

    def setup(self, worker: Any) -> None:
        self.arrived[self.name] = self._pickled

    def teardown(self, worker: Any) -> None:
        self.arrived.pop(self.name, None)


def _unpickled(name: str) -> Any:
    return cloudpickle.loads(_Model.arrived[name])


@functools.cache
def _release() -> str:
    return importlib.metadata.version("voxboost")


class _Parcel(distributed.WorkerPlugin):
    """The function that all tasks share. Taking it back stops any that is still running."""

    def __init__(self, function: Callable[[Any, Report], Any]) -> None:
        self.pickled, self.folder, self.release = cloudpickle.dumps(function), os.getcwd(), _release()
        self.is_withdrawn = False

    async def setup(self, worker: Any) -> None:
        await worker.set_resources(**_TURN)

    def teardown(self, worker: Any) -> None:
        self.is_withdrawn = True

    @functools.cached_property
    def function(self) -> Callable[[Any, Report], Any]:
        if self.release != _release():
            raise ValueError(f"a worker has voxboost {_release()}, and the client {self.release}")
        return cloudpickle.loads(self.pickled)


def _run(name: str, number: int, task: Any, between_reports: float) -> Any:
    worker = distributed.get_worker()
    parcel, last = worker.plugins[name], time.monotonic()

    def report(share: float) -> None:
        nonlocal last
        if parcel.is_withdrawn:
            raise CancelledError
        if time.monotonic() - last >= between_reports:
            last = time.monotonic()
            worker.log_event(name, [number, share])

    def work() -> Any:
        torch.set_num_threads(worker.state.nthreads)
        with files.working_in(parcel.folder):
            return parcel.function(task, report)

    try:
        return _thread.submit(work).result()
    except (OSError, ValueError) as error:
        error.__cause__ = error.__context__ = None  # if one did not pickle, Dask would change the error's class
        raise


class Cluster:
    is_cluster = True

    def __init__(self, client: Any, warn: Callable[[str], None]) -> None:
        self._client, self._warn, self._is_waiting = client, warn, False

    def count(self) -> int:
        """It waits for the first."""
        while not (count := self._present()):
            time.sleep(_POLL_SECONDS / 4)
        return count

    def _present(self) -> int:
        with self._talking():
            count = len(self._client.nthreads())
        if not count and not self._is_waiting:
            self._warn("the cluster has no workers: waiting for one")
        self._is_waiting = not count
        return count

    def memory(self) -> float:
        with self._talking():
            workers = self._client.scheduler_info(n_workers=-1)["workers"].values()
        return min((each["memory_limit"] or float("inf") for each in workers), default=float("inf"))

    @contextlib.contextmanager
    def _talking(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if self._client.status == "running" and not isinstance(error, (OSError, CancelledError)):
                raise
            raise ConnectionError("the connection to the Dask scheduler was lost") from None

    def run(
        self,
        function: Callable[[Task, Report], Result],
        tasks: Sequence[Task],
        progress: Callable[[int, float], None],
        name: Callable[[Task], str],
    ) -> Generator[tuple[int, Result | ChildProcessError], None, None]:
        """The scheduler holds only as many tasks as there are workers."""
        news: queue.SimpleQueue[Any] = queue.SimpleQueue()  # futures that are done, and reports
        room, counted, submitted, running = self.count(), time.monotonic(), 0, dict[Any, int]()
        with self._listening(parcel := _new_name(), news), self._plugged_in(parcel, _Parcel(function)):
            while running or submitted < len(tasks):
                if time.monotonic() - counted > _POLL_SECONDS:
                    room, counted = self._present(), time.monotonic()
                while submitted < len(tasks) and len(running) < room:
                    arguments = parcel, submitted, tasks[submitted], max(room / _REPORTS_A_SECOND, _POLL_SECONDS)
                    with self._talking():
                        future = self._client.submit(
                            _run, *arguments, key=f"{parcel}-{submitted}", resources=_TURN, retries=_RETRIES
                        )
                    future.add_done_callback(news.put)
                    running[future], submitted = submitted, submitted + 1
                try:
                    item = news.get(timeout=_POLL_SECONDS)
                except queue.Empty:
                    continue
                if isinstance(item, distributed.Future):
                    number = running.pop(item)
                    yield number, _result(item, name(tasks[number]))
                else:
                    progress(*item)

    @contextlib.contextmanager
    def _plugged_in(self, name: str, plugin: Any) -> Iterator[None]:
        try:
            with self._talking():
                self._client.register_plugin(plugin, name=name)
            yield
        finally:
            with contextlib.suppress(Exception):  # the scheduler may be gone
                self._client.unregister_worker_plugin(name)

    @contextlib.contextmanager
    def _listening(self, topic: str, news: queue.SimpleQueue[Any]) -> Iterator[None]:
        with self._talking():
            self._client.subscribe_topic(topic, lambda event: news.put(event[1]))
        try:
            yield
        finally:
            with contextlib.suppress(Exception):
                self._client.unsubscribe_topic(topic)

    @contextlib.contextmanager
    def sharing(self, model: Value) -> Iterator[Resident[Value]]:
        with self._plugged_in(name := _new_name(), _Model(name, model)):
            yield Resident(model, functools.partial(_unpickled, name), name)


def _new_name() -> str:
    return f"voxboost-{uuid.uuid4().hex}"


def _result(future: Any, name: str) -> Any:
    try:
        return future.result()
    except distributed.KilledWorker as error:
        return ChildProcessError(f"{error.allowed_failures + 1} workers died on {name}, perhaps for lack of memory")
    except CancelledError:
        raise ConnectionError(f"the Dask scheduler was lost, or gave up, during {name}") from None
    finally:
        future.release()
