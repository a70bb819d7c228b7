"""The thread that runs the model, as the event loop sees it."""

import asyncio
import contextlib
import functools
import logging
import queue
import threading
from collections.abc import Callable, Sequence

from packmul._lm.generation import Batch, Generation, Progress
from packmul._server.errors import ApiError


class Ticket:
    """A request's generations, and what has come of them."""

    def __init__(self, generations: Sequence[Generation], streaming: bool) -> None:
        self.generations, self.streaming = generations, streaming
        self._news: list[Progress] = []
        self._error: ApiError | None = None
        self._changed = asyncio.Event()

    def put(self, news: Progress | ApiError) -> None:
        if isinstance(news, ApiError):
            self._error = news
        else:
            self._news.append(news)
        self._changed.set()

    async def take(self) -> list[Progress]:
        """All that is new, once there is any."""
        await self._changed.wait()
        if self._error is None:
            self._changed.clear()
        elif not self._news:
            raise self._error
        news, self._news = self._news, []
        return news


class Worker:
    """Its methods are for the event loop. The batch is the thread's alone."""

    def __init__(self, batch: Batch, places: int) -> None:
        self._batch, self.places = batch, places
        self._tickets: dict[Generation, Ticket] = {}
        self._commands: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._work, name="decoder", daemon=True)
        self._is_closed = False
        # The thread's: progress that no one is waiting for is handed over when it is whole.
        self._unsent: dict[Generation, list[Progress]] = {}

    def start(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._thread.start()

    def close(self) -> None:
        """Ends every request with an error."""
        self._is_closed = True
        self._fail(list(self._tickets), ApiError(503, "the server is shutting down"))
        self._commands.put(None)

    def join(self, seconds: float) -> None:
        self._thread.join(seconds)

    @property
    def taken(self) -> int:
        return len(self._tickets)

    def check_room(self, count: int) -> None:
        if self._is_closed:
            raise ApiError(503, "the server is shutting down")
        if self.taken + count > self.places:
            message = f"the queue is full: {self.taken} of {self.places} places are taken"
            raise ApiError(429, message, code="queue_full")

    def submit(self, ticket: Ticket) -> None:
        self.check_room(len(ticket.generations))
        for generation in ticket.generations:
            self._tickets[generation] = ticket
            self._commands.put(functools.partial(self._add, generation, ticket.streaming))

    def withdraw(self, ticket: Ticket, error: ApiError) -> None:
        """Frees whatever places it still has."""
        if left := [each for each in ticket.generations if self._tickets.pop(each, None)]:
            ticket.put(error)
            self._commands.put(functools.partial(self._cancel, left))

    def _fail(self, generations: list[Generation], error: ApiError) -> None:
        for generation in generations:
            if ticket := self._tickets.get(generation):
                self.withdraw(ticket, error)

    def _deliver(self, steps: list[Progress]) -> None:
        for step in steps:
            if step.error:
                self._fail([step.generation], ApiError(500, str(step.error)))
            elif ticket := self._tickets.get(step.generation):
                ticket.put(step)
                if step.finish_reason:
                    del self._tickets[step.generation]

    # The rest runs on the thread.

    def _work(self) -> None:
        while True:
            if self._batch.unfinished and self._commands.empty():
                self._step()
            elif command := self._commands.get():
                command()
            else:
                return

    def _step(self) -> None:
        ready, generations = [], list(self._batch.unfinished)
        try:
            steps = self._batch.step()
        except BaseException as error:  # a panic in the tokenizer is no `Exception`
            self._give_up(generations, error)
            return
        for step in steps:
            if (unsent := self._unsent.get(step.generation)) is None:
                ready.append(step)
                continue
            unsent.append(step)
            if step.finish_reason:
                ready += self._unsent.pop(step.generation)
        if ready:
            self._tell(functools.partial(self._deliver, ready))

    def _add(self, generation: Generation, streaming: bool) -> None:
        try:
            self._batch.add(generation)
        except Exception as error:
            self._give_up([generation], error)
        else:
            if not streaming:
                self._unsent[generation] = []

    def _cancel(self, generations: list[Generation]) -> None:
        for generation in generations:
            self._batch.cancel(generation)
            self._unsent.pop(generation, None)

    def _give_up(self, generations: list[Generation], error: BaseException) -> None:
        logging.getLogger("packmul").error("the decoder failed: %r", error)
        self._cancel(generations)
        failure = ApiError(500, f"the decoder failed: {error!r}")
        self._tell(functools.partial(self._fail, generations, failure))

    def _tell(self, callback: Callable[[], None]) -> None:
        with contextlib.suppress(RuntimeError):  # the loop ended during a long step
            self._loop.call_soon_threadsafe(callback)
