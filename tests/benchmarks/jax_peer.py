"""Times one of freshet_bench's workloads under jax.jit, and prints milliseconds a step.

Usage: jax_peer.py WORKLOAD SECONDS
"""

import sys
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from timing import ITERATIONS, LEARNING_RATE, LSTMS, MOMENTUM, VOCABULARY, Step, milliseconds

Weights = dict[str, Any]
RANDOM = np.random.default_rng(0)


def drawn(**shapes: tuple[int, ...]) -> Weights:
    return {
        name: jnp.asarray(RANDOM.uniform(-0.1, 0.1, shape), jnp.float32)
        for name, shape in shapes.items()
    }


def training(loss_of: Callable[..., Any], weights: Weights, statistics: Any, *batch: Any) -> Step:
    """`loss_of` takes weights, statistics and the batch, and gives the next statistics too."""

    def train(weights: Weights, velocity: Weights, statistics: Any, *batch: Any) -> Any:
        differentiate = jax.value_and_grad(loss_of, has_aux=True)
        (loss, statistics), slopes = differentiate(weights, statistics, *batch)
        velocity = {name: MOMENTUM * velocity[name] + slopes[name] for name in weights}
        weights = {name: weights[name] - LEARNING_RATE * velocity[name] for name in weights}
        return loss, weights, velocity, statistics

    fast = jax.jit(train, donate_argnums=(0, 1, 2))
    carried = [weights, jax.tree.map(jnp.zeros_like, weights), statistics]

    def step() -> float:
        loss, *carried[:] = fast(*carried, *batch)
        return float(loss)

    return step


def lstm(name: str) -> Step:
    steps, batch, width, hidden = LSTMS[name]

    def loss_of(w: Weights, nothing: None, tokens: Any, labels: Any) -> Any:
        def cell(state: Any, projected: Any) -> Any:
            enter, forget, new, leave = jnp.split(projected + state[0] @ w["hidden"], 4, axis=1)
            memory = jax.nn.sigmoid(forget) * state[1] + jax.nn.sigmoid(enter) * jnp.tanh(new)
            output = jax.nn.sigmoid(leave) * jnp.tanh(memory)
            return (output, memory), output

        start = jnp.zeros((batch, hidden))
        outputs = jax.lax.scan(cell, (start, start), w["table"][tokens] @ w["input"] + w["bias"])[1]
        scores = jax.nn.log_softmax(outputs @ w["logits"] + w["offset"])
        return -jnp.take_along_axis(scores, labels[..., None], axis=2).mean(), nothing

    weights = drawn(
        table=(VOCABULARY, width),
        input=(width, 4 * hidden),
        hidden=(hidden, 4 * hidden),
        bias=(4 * hidden,),
        logits=(hidden, VOCABULARY),
        offset=(VOCABULARY,),
    )
    tokens = RANDOM.integers(VOCABULARY, size=(2, steps, batch))
    return training(loss_of, weights, None, jnp.asarray(tokens[0]), jnp.asarray(tokens[1]))


def mlp_bn() -> Step:
    def loss_of(w: Weights, moving: Any, x: Any, y: Any) -> Any:
        first = jnp.tanh(x @ w["w1"] + w["b1"])
        moments = jnp.stack([first.mean(axis=0), first.var(axis=0)])
        normal = (first - moments[0]) * jax.lax.rsqrt(moments[1] + 1e-5) * w["gamma"] + w["beta"]
        guess = jnp.tanh(normal @ w["w2"] + w["b2"]) @ w["w3"] + w["b3"]
        return jnp.square(guess - y).mean(), 0.9 * moving + 0.1 * moments

    row = (20,)
    weights = drawn(
        w1=(1, 20), b1=row, gamma=row, beta=row, w2=(20, 20), b2=row, w3=(20, 1), b3=(1,)
    )
    angles = jnp.asarray(RANDOM.uniform(0, 6.28, (10, 1)), jnp.float32)
    return training(loss_of, weights, jnp.zeros((2, 20)), angles, jnp.sin(angles))


def scalar_loop() -> Step:
    @jax.jit
    def run(count: Any, a: Any) -> Any:
        start = (jnp.int32(0), jnp.float32(0))
        return jax.lax.while_loop(lambda s: s[0] < count, lambda s: (s[0] + 1, s[1] * a + 1), start)

    feeds = jnp.int32(ITERATIONS), jnp.float32(0.5)
    return lambda: float(run(*feeds)[1])


if __name__ == "__main__":
    workload = sys.argv[1]
    others = {"mlp_bn": mlp_bn, "scalar_loop": scalar_loop}
    chosen = lstm(workload) if workload in LSTMS else others[workload]()
    print(f"{milliseconds(chosen, float(sys.argv[2])):.4g}")
