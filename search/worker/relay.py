"""The actor that carries workers' requests to the coordinator, which lives in the driver, and its replies back."""

import asyncio
from typing import Any

from paceline.search.worker.messages import Pulse, Reply, Request, Unusable


class Relay:
    """After a restart the driver brings the references again, and workers call again. Only a dismissal can be lost."""

    def __init__(self) -> None:
        self._references: list[Any] = []
        self._published = asyncio.Event()
        self._inbox: asyncio.Queue[Request | Unusable | Pulse] = asyncio.Queue()
        self._callers: dict[str, asyncio.Future[Reply]] = {}
        self._dismissed = asyncio.Event()

    async def publish(self, references: list[Any]) -> None:
        self._references = references
        self._published.set()

    async def join(self) -> list[Any]:
        """References to the worker's `Setup` and to the data."""
        await self._published.wait()
        return self._references

    async def call(self, request: Request | Unusable) -> Reply:
        reply = self._callers[request.worker] = asyncio.get_running_loop().create_future()
        self._inbox.put_nowait(request)
        return await reply

    async def pulse(self, pulse: Pulse) -> None:
        self._inbox.put_nowait(pulse)

    async def take(self) -> list[Request | Unusable | Pulse] | None:
        """None after a start, until it has been supplied."""
        if not self._published.is_set():
            return None
        requests = [await self._inbox.get()]
        return requests + [self._inbox.get_nowait() for _ in range(self._inbox.qsize())]

    async def answer(self, replies: dict[str, Reply]) -> None:
        for worker, reply in replies.items():
            if caller := self._callers.pop(worker, None):
                caller.set_result(reply)

    async def dismiss(self) -> None:
        self._dismissed.set()

    async def dismissal(self) -> None:
        await self._dismissed.wait()
