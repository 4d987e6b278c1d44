"""Concurrent calls share batches, and each gets its own result."""

import asyncio
import threading

import pytest

from manipt.web.batcher import Batcher


def test_inputs_that_arrive_during_a_call_form_the_next_batches():
    batches, is_started, may_finish = [], threading.Event(), threading.Event()

    def double_values(values):
        batches.append(values)
        is_started.set()
        may_finish.wait()
        return [2 * value for value in values]

    async def submit_values():
        batcher = Batcher(double_values, 4)
        tasks = [asyncio.create_task(batcher.submit(0))]
        await asyncio.to_thread(is_started.wait)
        tasks += [asyncio.create_task(batcher.submit(value)) for value in range(1, 7)]
        await asyncio.sleep(0)
        may_finish.set()
        return await asyncio.gather(*tasks)

    assert asyncio.run(submit_values()) == [0, 2, 4, 6, 8, 10, 12]
    assert batches == [[0], [1, 2, 3, 4], [5, 6]]


def test_an_error_fails_only_its_batch():
    batcher = Batcher(lambda values: [1 / value for value in values], 4)
    with pytest.raises(ZeroDivisionError):
        asyncio.run(batcher.submit(0))
    assert asyncio.run(batcher.submit(2)) == 0.5
