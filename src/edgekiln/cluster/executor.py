"""Runs a build's jobs as Ray tasks, with their needs as resources and labels. Ray places, queues and retries them."""

import itertools
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Container, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

from edgekiln import environment
from edgekiln.cluster import relay
from edgekiln.cluster.connection import RETRIES, connected
from edgekiln.cluster.protocol import Dismissal
from edgekiln.cluster.remote_job import Driver, Inputs, RemoteJob
from edgekiln.console import human_size
from edgekiln.dvc_adapter import Stage
from edgekiln.errors import UserError
from edgekiln.parallel.executor import Executor, View
from edgekiln.programs import last_line
from edgekiln.run.job import Job
from edgekiln.run.process import STOP_SECONDS
from edgekiln.toolchain.engine import ENGINES, current_engine, wanted_runtime

TIMING_LABEL = "timing"
# Each holds at most one parcel, which is what bounds the driver's memory.
THREADS = 4
NODE_CHECK_SECONDS = 1.0


@dataclass(frozen=True)
class Node:
    id: str
    name: str
    resources: Mapping[str, float]
    labels: Mapping[str, str]


@dataclass(frozen=True)
class Demand:
    cpus: float = 1
    gpus: int = 0
    memory: int = 0
    labels: Mapping[str, str] = field(default_factory=dict)

    def ray_options(self) -> dict[str, Any]:
        memory = self.memory or None
        return {"num_cpus": self.cpus, "num_gpus": self.gpus, "memory": memory, "label_selector": dict(self.labels)}

    def conditions(self) -> dict[str, Callable[[Node], bool]]:
        """What a node must have, in words, and how to tell."""

        def at_least(resource: str, amount: float) -> Callable[[Node], bool]:
            return lambda node: node.resources.get(resource, 0) >= amount

        def labelled(key: str, value: str) -> Callable[[Node], bool]:
            return lambda node: node.labels.get(key) == value

        return {
            "a CPU for jobs": at_least("CPU", self.cpus),
            **({"a GPU": at_least("GPU", self.gpus)} if self.gpus else {}),
            **({f"{human_size(self.memory)} of memory": at_least("memory", self.memory)} if self.memory else {}),
            **{f"the label {key}={value}": labelled(key, value) for key, value in self.labels.items()},
        }

    def fits(self, node: Node) -> bool:
        return all(holds(node) for holds in self.conditions().values())


def live_nodes() -> list[Node]:
    import ray

    alive = (node for node in ray.nodes() if node["Alive"])
    return [Node(node["NodeID"], node["NodeName"], node["Resources"], node["Labels"]) for node in alive]


def demand_of(job: Job, labels: Mapping[str, str], nodes: Sequence[Node]) -> Demand:
    """A timed job asks for as many CPUs as its largest possible node has, so that Ray runs nothing beside it."""
    memory = environment.size("EDGEKILN_MEMORY", "0")
    gpus, labels = int(job.needs.gpu), {**labels, **dict.fromkeys(sdk_labels(job), "true")}
    if not job.needs.quiet:
        return Demand(1, gpus, memory, labels)
    if any(map(Demand(1, gpus, memory, for_timing := {**labels, TIMING_LABEL: "true"}).fits, nodes)):
        labels = for_timing
    possible = filter(Demand(1, gpus, memory, labels).fits, nodes)
    return Demand(max((node.resources["CPU"] for node in possible), default=1), gpus, memory, labels)


def sdk_labels(job: Job) -> dict[str, str]:
    """The label of each licensed SDK that the job needs, and what a node with that label must have."""
    found = {}
    for sdk in (step.toolchain.sdk or {} for step in job.steps):
        if image := sdk.get("image"):
            found[f"sdk-{image.removeprefix('sha256:')[:12]}"] = f"the image {image}"
        elif sdk.get("wheel") and sdk.get("sha256"):
            name = sdk["wheel"].partition("/")[2]
            found[f"sdk-{sdk['sha256'][:12]}"] = f"{name} in the folder that EDGEKILN_VENDOR names"
    return found


def what_is_missing(job: Job, demand: Demand, nodes: Sequence[Node]) -> str | None:
    """A sentence or two, unless a node can take the job."""
    if any(map(demand.fits, nodes)):
        return None
    conditions = demand.conditions()
    absent = [words for words, holds in conditions.items() if not any(map(holds, nodes))]
    text = f"No node has {' or '.join(absent)}." if absent else f"No one node has {' and '.join(conditions)}."
    for label, holding in sdk_labels(job).items():
        if f"the label {label}=true" in absent:
            text += f" Start a worker that has {holding}, with `--labels {label}=true`."
    return text


@dataclass(frozen=True)
class Cluster:
    """What the user says about it."""

    address: str
    labels: Mapping[str, str] = field(default_factory=dict)
    """Only nodes with all of these labels get jobs."""
    wait: bool = False
    """Whether a job that no node can take waits for an autoscaler to add one."""

    @contextmanager
    def executor(self, job_of: Mapping[Stage, Job], view: View, at_home: Executor) -> Iterator[Executor]:
        with connected(self.address):
            yield ClusterExecutor(job_of, view, at_home, self)


@dataclass(eq=False)
class _Task:
    remote: RemoteJob
    ticket: int
    """Tells this submission of the job from an earlier one."""
    result: Future[bool] = field(default_factory=Future)
    demand: Demand | None = None
    missing: str | None = None
    reference: Any = None


class ClusterExecutor:
    """The caller has connected to Ray. Stages that need the whole project go to `at_home`."""

    def __init__(self, job_of: Mapping[Stage, Job], view: View, at_home: Executor, options: Cluster) -> None:
        import ray

        self._view, self._at_home, self._options = view, at_home, options
        self._jobs = {stage: job for stage, job in job_of.items() if stage.arguments and _can_leave(job)}
        self._driver = Driver(Inputs(job_of.values()), view, _runtime())
        self._nodes, self._version = live_nodes(), relay.installed_version()
        self._warn_of_missing_nodes()
        ray.cloudpickle.register_pickle_by_value(relay)
        here = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
        # Ray's annotations lack options that it documents.
        remote: Any = ray.remote
        self._relay = remote(num_cpus=0, max_concurrency=100_000, label_selector=here)(relay.Relay).remote()
        self._function = remote(max_retries=RETRIES, retry_exceptions=[InterruptedError])(relay.run_task)
        self._tasks: dict[int, _Task] = {}
        self._tickets = itertools.count()
        self._lock = threading.RLock()
        self._lost: str | None = None
        self._stopped = threading.Event()
        self._pool = ThreadPoolExecutor(THREADS)
        self._listener = threading.Thread(target=self._listen, daemon=True)
        self._listener.start()

    def choose(self, ready: Sequence[Stage], running: Collection[Stage]) -> Stage | None:
        local = [[stage for stage in stages if stage not in self._jobs] for stages in (ready, running)]
        return self._at_home.choose(*local) or next((stage for stage in ready if stage in self._jobs), None)

    def start(self, stage: Stage) -> Future[bool]:
        if stage not in self._jobs:
            return self._at_home.start(stage)
        task = _Task(RemoteJob(self._driver, stage, self._jobs[stage]), next(self._tickets))
        with self._lock:
            self._tasks[task.ticket] = task
            self._place(task)
        return task.result

    def expect(self, upcoming: Iterable[Stage], running: Collection[Stage], ended: Container[Stage]) -> None:
        """A worker cannot start before it has the job's inputs."""

    def stop(self) -> None:
        """Waits until the workers have stopped their containers. Were the driver killed, they would do so anyway."""
        import ray

        with self._lock:
            tasks, self._tasks = list(self._tasks.values()), {}
        references = [task.reference for task in tasks if task.reference]
        for reference in references:
            ray.cancel(reference, recursive=False)
        self._at_home.stop()
        if references:
            ray.wait(references, num_returns=len(references), timeout=STOP_SECONDS)
        self._stopped.set()
        ray.kill(self._relay)
        self._listener.join()
        self._pool.shutdown()
        for task in tasks:
            task.remote.close(succeeded=False)
        if sent := self._driver.sent:
            size = human_size(sent["bytes"])
            self._view.note(f"Sent to workers: {sent['data']} files of data/ and {sent['other']} others, {size}.")

    def _warn_of_missing_nodes(self) -> None:
        """Before anything is built. It is no error yet, since DVC may find that such a stage need not run."""
        labels = defaultdict(list)
        for job in self._jobs.values():
            if missing := what_is_missing(job, self._demand(job), self._nodes):
                labels[missing].append(job.label)
        for missing, found in labels.items():
            names = ", ".join(found[:3]) + (f" and {len(found) - 3} more" if found[3:] else "")
            fate = "wait for a node" if self._options.wait else "fail"
            self._view.note(f"warning: {names} will {fate}, unless up to date. {missing}")

    def _demand(self, job: Job) -> Demand:
        return demand_of(job, self._options.labels, self._nodes)

    def _place(self, task: _Task) -> None:
        """Submits a task that is not running, or submits it again if other nodes have changed what it must ask for."""
        import ray

        job, demand = task.remote.job, self._demand(task.remote.job)
        missing = what_is_missing(job, demand, self._nodes)
        if self._lost or (missing and not self._options.wait):
            reason = self._lost or f"the cluster cannot run this. {missing} --ray-wait waits for an autoscaler."
            return self._end(task.ticket, f"error: {reason}")
        if missing and missing != task.missing:
            self._view.line(task.remote.title, f"Waiting for a node. {missing}")
        task.missing = missing
        if demand == task.demand:
            return
        if task.reference:
            ray.cancel(task.reference, recursive=False)
            del self._tasks[task.ticket]
            task.ticket = next(self._tickets)
            self._tasks[task.ticket] = task
        ticket, task.demand = task.ticket, demand
        function = self._function.options(name=job.label, **demand.ray_options())
        task.reference = function.remote(self._relay, ticket, self._version)
        task.reference.future().add_done_callback(lambda done: self._in_pool(self._on_return, ticket, done))

    def _listen(self) -> None:
        import ray

        try:
            calls, checked = self._relay.take.remote(), time.monotonic()
            while not self._stopped.is_set():
                if ray.wait([calls], timeout=NODE_CHECK_SECONDS)[0]:
                    for number, request in ray.get(calls):
                        self._in_pool(self._answer, number, *request)
                    calls = self._relay.take.remote()
                if time.monotonic() - checked > NODE_CHECK_SECONDS:
                    self._check_nodes()
                    checked = time.monotonic()
        except Exception as error:
            # Whatever the cause, no job can finish without this thread.
            with self._lock:
                self._lost = f"contact with the cluster was lost: {last_line(str(error))} Run the build again."
                for ticket in list(self._tasks):
                    self._end(ticket, f"error: {self._lost}")

    def _check_nodes(self) -> None:
        """Ray would keep a task waiting for ever once the last node that could take it has gone."""
        if (nodes := live_nodes()) != self._nodes:
            with self._lock:
                self._nodes, alive = nodes, {node.id for node in nodes}
                for task in list(self._tasks.values()):
                    if task.remote.node not in alive:
                        self._place(task)

    def _in_pool(self, function: Callable[..., None], *arguments: object) -> None:
        # The pool refuses work once the build has stopped.
        with suppress(RuntimeError):
            self._pool.submit(function, *arguments)

    def _answer(self, number: int, ticket: int, attempt: str, method: str, arguments: tuple[Any, ...]) -> None:
        with self._lock:
            task = self._tasks.get(ticket)
        reply = Dismissal()
        try:
            reply = task.remote.answer(attempt, method, arguments) if task else reply
        except Exception as error:
            self._end(ticket, error)
        self._relay.reply.remote(number, reply)

    def _on_return(self, ticket: int, returned: Future[str | None]) -> None:
        import ray

        if (error := returned.exception()) is None:
            return self._end(ticket, returned.result())
        if isinstance(error, ray.exceptions.RayTaskError) and not isinstance(error.cause, InterruptedError):
            return self._end(ticket, f"error: {error}")
        self._end(
            ticket,
            f"error: Ray gave up on it ({type(error).__name__}), which it does after losing {RETRIES + 1} workers. "
            "If they ran out of memory, set EDGEKILN_MEMORY to what one stage needs.",
        )

    def _end(self, ticket: int, failure: str | Exception | None) -> None:
        """Only the first call for a ticket counts. An exception that is not the user's to fix ends the build."""
        import ray

        with self._lock:
            task = self._tasks.pop(ticket, None)
        if task is None:
            return
        if failure is not None and task.reference:
            ray.cancel(task.reference, recursive=False)
        try:
            task.remote.close(succeeded=failure is None)
        except Exception as error:
            failure = error
        if isinstance(failure, UserError | FileNotFoundError):
            failure = f"error: {failure}"
        if isinstance(failure, Exception):
            return task.result.set_exception(failure)
        if failure is not None:
            self._report(task.remote, failure)
        task.result.set_result(failure is None)

    def _report(self, remote: RemoteJob, failure: str) -> None:
        self._view.lines(remote.title, failure.encode(errors="replace"))
        if name := next((node.name for node in self._nodes if node.id == remote.node), None):
            self._view.line(remote.title, f"It ran on the worker {name}.")


def _can_leave(job: Job) -> bool:
    """A job that names no usable SDK also stays, to fail with the message that says how to name one."""
    lacks_sdk = job.needs.sdk and not sdk_labels(job)
    return bool(job.steps) and not (job.needs.data or job.needs.review or lacks_sdk)


def _runtime() -> str:
    if (wanted := wanted_runtime()) == "local":
        return wanted
    return "container" if wanted in ENGINES or current_engine() else "any"
