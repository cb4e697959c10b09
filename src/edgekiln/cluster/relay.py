"""The code that Ray itself sends to the nodes. It imports nothing of edgekiln's before it has compared versions."""

import asyncio
import hashlib
import importlib.metadata
import importlib.util
import itertools
from pathlib import Path
from typing import Any


class Relay:
    """An actor that passes the workers' calls to the driver, since Ray lets nobody call a driver.

    Only the driver's own process touches the project. File content passes by reference, through Ray's object store.
    """

    def __init__(self) -> None:
        self._calls: asyncio.Queue[tuple[int, Any]] = asyncio.Queue()
        self._replies: dict[int, asyncio.Future[Any]] = {}
        self._numbers = itertools.count()

    async def call(self, request: Any) -> Any:
        number = next(self._numbers)
        self._replies[number] = reply = asyncio.get_running_loop().create_future()
        self._calls.put_nowait((number, request))
        return await reply

    async def take(self) -> list[tuple[int, Any]]:
        first = await self._calls.get()
        return [first, *(self._calls.get_nowait() for _ in range(self._calls.qsize()))]

    async def reply(self, number: int, value: Any) -> None:
        if not (reply := self._replies.pop(number)).done():
            reply.set_result(value)


def installed_version() -> str:
    """With a hash of the code, since two checkouts can have the same version number."""
    spec = importlib.util.find_spec("edgekiln")
    if spec is None or spec.origin is None:
        return "no edgekiln"
    package, digest = Path(spec.origin).parent, hashlib.sha256()
    for file in sorted(package.rglob("*.py")):
        if file.relative_to(package).parts[0] != "pipeline":
            digest.update(file.read_bytes())
    return f"edgekiln {importlib.metadata.version('edgekiln')} (code {digest.hexdigest()[:8]})"


def run_task(relay: Any, ticket: int, drivers_version: str) -> str | None:
    """Gives None if the job has succeeded, and otherwise what is still to be said about its failure."""
    import ray

    here = ray.get_runtime_context().get_node_id()
    if (version := installed_version()) != drivers_version:
        name = next(node["NodeName"] for node in ray.nodes() if node["NodeID"] == here)
        return (
            f"error: the worker {name} has {version}, and the driver has {drivers_version}. "
            "Install the same edgekiln on both, and start the worker again."
        )
    from edgekiln.cluster.worker import work

    return work(relay, ticket, here)
