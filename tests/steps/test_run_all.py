"""Work that is done side by side."""

import asyncio
import gc
import weakref

from forge.steps.concurrency import RowLimit, run_all


def test_what_the_work_holds_is_freed_without_a_collection():
    """A run seldom collects, so a corpus's vectors would pile up."""

    async def still_held():
        async def work(job):
            await asyncio.sleep(0)

        held = weakref.ref(work)
        await run_all(iter(range(5)), work, RowLimit(2))
        del work
        await asyncio.sleep(0)
        return held()

    gc.disable()
    try:
        assert asyncio.run(still_held()) is None
    finally:
        gc.enable()
