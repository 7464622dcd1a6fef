"""Work on other threads. concurrent.futures would not do: it refuses work once the main thread has ended."""

import os
from collections import deque
from collections.abc import Callable, Sequence
from threading import Event, Thread


class Job(Thread):
    """A call that starts at once on its own thread. If no thread can start, the caller's makes the call."""

    def __init__(self, function: Callable[..., object], *args: object) -> None:
        super().__init__(target=function, args=args, name="nnwrap-storage", daemon=False)
        self.error: Exception | None = None
        self.done = Event()  # a `join` that Ctrl-C interrupts takes the thread for finished ever after
        try:
            self.start()
        except RuntimeError:  # at the limit on threads or, in Python 3.12.1, once the main thread has ended
            self.run()

    def run(self) -> None:
        """Make the call and keep its error."""
        try:
            super().run()
        except Exception as error:
            self.error = error
        finally:
            self.done.set()

    def finish(self) -> None:
        """Wait for the call, and raise what it raised."""
        self.done.wait()
        if self.error is not None:
            raise self.error


def parallel_map[Item, Result](
    function: Callable[[Item], Result], items: Sequence[Item], most: int = 4
) -> list[Result]:
    """`function` of each item, on at `most` that many threads. Four are enough to fill the memory bus."""
    queue = deque(enumerate(items))
    results: dict[int, Result] = {}

    def work() -> None:
        while True:
            try:
                index, item = queue.popleft()
            except IndexError:
                return
            results[index] = function(item)

    n_threads = min(most, os.cpu_count() or 1, len(items))
    helpers = [Job(work) for _ in range(n_threads - 1)]  # this thread works too
    try:
        work()
    finally:
        queue.clear()
        for helper in helpers:
            helper.done.wait()
    for helper in helpers:
        helper.finish()
    return [results[index] for index in range(len(items))]
