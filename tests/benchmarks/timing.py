"""What the peers share: the workloads' sizes, and the timer."""

import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

LEARNING_RATE = 0.01
MOMENTUM = 0.9
VOCABULARY = 96
ITERATIONS = 100_000

Step = Callable[[], object]


class Recurrent(NamedTuple):
    steps: int
    batch: int
    width: int
    hidden: int


LSTMS = {"lstm": Recurrent(100, 32, 64, 256), "lstm_small": Recurrent(200, 8, 16, 32)}


def milliseconds(step: Step, seconds: float, least: int = 3) -> float:
    """The median over `seconds` and at least `least` steps, after three that warm up."""
    for _ in range(3):
        step()
    times: list[float] = []
    end = time.perf_counter() + seconds
    while len(times) < least or time.perf_counter() < end:
        start = time.perf_counter()
        step()
        times.append(time.perf_counter() - start)
    return 1000 * statistics.median(times)
