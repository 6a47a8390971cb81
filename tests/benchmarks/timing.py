"""What the peers share: the workloads' sizes, and the timer."""

import statistics
import sys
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


class ModelWorkload(NamedTuple):
    model: str
    batch: int
    mode: str  # "infer", or the optimizer
    precision: str


MODEL_WORKLOADS = {
    f"{work.model}_{'infer' if work.mode == 'infer' else 'train'}_{work.precision}": work
    for work in [
        *(ModelWorkload(m, 1, "infer", "f32") for m in ("resnet50", "mobilenet_v2")),
        *(ModelWorkload(m, 1, "infer", "f32") for m in ("inception_v3", "gpt")),
        *(ModelWorkload(m, 1, "infer", "bf16") for m in ("resnet50", "gpt")),
        ModelWorkload("resnet50", 8, "sgd", "bf16"),
        ModelWorkload("gpt", 8, "adamw", "bf16"),
        ModelWorkload("mlp", 256, "sgd", "bf16"),
        ModelWorkload("resnet50", 8, "sgd", "f32"),
        ModelWorkload("mobilenet_v2", 16, "sgd", "f32"),
        ModelWorkload("unet", 4, "sgd", "f32"),
    ]
}


def serve(step: Step) -> None:
    """Answers each line of the input, a number of seconds, with the milliseconds of a step."""
    for line in sys.stdin:
        print(f"milliseconds {milliseconds(step, float(line), warm_ups=1):.4g}", flush=True)


def milliseconds(step: Step, seconds: float, least: int = 3, warm_ups: int = 3) -> float:
    """The median over `seconds` and at least `least` steps, after some that warm up."""
    for _ in range(warm_ups):
        step()
    times: list[float] = []
    end = time.perf_counter() + seconds
    while len(times) < least or time.perf_counter() < end:
        start = time.perf_counter()
        step()
        times.append(time.perf_counter() - start)
    return 1000 * statistics.median(times)
