"""The `n` answers to one request, side by side."""

import asyncio
from collections.abc import AsyncGenerator, Callable
from dataclasses import replace

from models.conversation import Delta, Progress, Reply, Request
from models.serving.answer import Answer
from models.serving.manager import Manager


class Choices:
    """The others are asked once the first has begun, so that they find its prompt in the cache."""

    def __init__(self, manager: Manager, submit: Callable[[Request], Answer], request: Request, count: int) -> None:
        self.manager, self.submit, self.request, self.count = manager, submit, request, count
        self._answers: list[Answer] = []
        self._cancelled = False

    def cancel(self) -> None:
        self._cancelled = True
        for answer in self._answers:
            answer.cancel()

    def _request(self, index: int) -> Request:
        generation = self.request.generation
        if generation.seed is None:
            return self.request
        return replace(self.request, generation=generation.replace(seed=generation.seed + index))

    @property
    def _width(self) -> int:
        """No more at once than a batch holds: the rest would only take others' places in the queue."""
        settings, plan = self.manager.settings, self.manager.backend and self.manager.backend.plan
        return plan.shape.batch if plan and settings.backend == "local" else settings.max_batch

    async def events(self) -> AsyncGenerator[tuple[int, Delta | Reply], None]:
        """Each with its choice's index. The first error ends them all."""
        arrived: asyncio.Queue[tuple[int, Delta | Reply | Exception]] = asyncio.Queue()
        readers, ended = [], 0

        async def read(index: int, answer: Answer) -> None:
            try:
                async for event in answer:
                    if not isinstance(event, Progress):
                        arrived.put_nowait((index, event))
            except Exception as error:
                arrived.put_nowait((index, error))

        def ask_up_to(count: int) -> None:
            for index in range(len(self._answers), min(count, 1 if self._cancelled else self.count)):
                self._answers.append(self.submit(self._request(index)))
                readers.append(asyncio.create_task(read(index, self._answers[-1])))

        try:
            ask_up_to(1)
            while ended < len(self._answers):
                index, event = await arrived.get()
                if isinstance(event, Exception):
                    raise event
                ended += isinstance(event, Reply)
                ask_up_to(ended + self._width)
                yield index, event
        finally:
            self.cancel()
            for reader in readers:
                reader.cancel()
