"""Shares one recent answer among all who ask, so that twenty open pages cost the storage no more than one."""

import asyncio
import math
import time
from collections.abc import Callable

GRACE = 2.0  # seconds past its life for which an answer still serves while its successor is being made


class Recent[T]:
    """Lives on the event loop. `make` runs in a thread, one call at a time, and is given the previous answer."""

    def __init__(self, make: Callable[[T | None], T], life: Callable[[float], float]) -> None:
        """`life` gives the seconds for which an answer serves, from the seconds that it took to make."""
        self._make, self._life = make, life
        self._value: T | None = None
        self._expiry = -math.inf
        self._making = asyncio.Lock()

    async def get(self, *, fresh: bool = False) -> T:
        """With `fresh`, the answer is made after this call began."""
        grace = GRACE if self._making.locked() else 0
        if fresh or self._value is None or time.monotonic() > self._expiry + grace:
            async with self._making:
                if fresh or self._value is None or time.monotonic() > self._expiry:
                    start = time.monotonic()
                    self._value = await asyncio.to_thread(self._make, self._value)
                    end = time.monotonic()
                    self._expiry = end + self._life(end - start)
        return self._value
