"""Combines concurrent calls into batches."""

import asyncio
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from queue import SimpleQueue


class Batcher[Input, Output]:
    """Runs a function in one thread, on all inputs that arrived while its last call was running.

    A single input is never delayed, and the batches grow with the load.

    Args:
        function: Maps a list of inputs to one output each.
        max_batch_size: The maximum number of inputs per call.
    """

    def __init__(
        self, function: Callable[[list[Input]], Iterable[Output]], max_batch_size: int
    ) -> None:
        self._function = function
        self._max_batch_size = max_batch_size
        self._queue: SimpleQueue[tuple[Input, Future[Output]]] = SimpleQueue()
        self._executor = ThreadPoolExecutor(1, "batcher")

    async def submit(self, value: Input) -> Output:
        """Return the output for `value`, or raise the exception that its batch raised."""
        future: Future[Output] = Future()
        self._queue.put((value, future))
        self._executor.submit(self._run_batch)
        return await asyncio.wrap_future(future)

    def _run_batch(self) -> None:
        batch: dict[Future[Output], Input] = {}
        while len(batch) < self._max_batch_size and not self._queue.empty():
            value, future = self._queue.get()
            if future.set_running_or_notify_cancel():
                batch[future] = value
        if not batch:
            return
        try:
            results = list(zip(batch, self._function(list(batch.values())), strict=True))
        except Exception as error:
            for future in batch:
                future.set_exception(error)
            return
        for future, output in results:
            future.set_result(output)
