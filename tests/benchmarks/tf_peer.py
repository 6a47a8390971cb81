"""Times one of freshet_bench's workloads in TensorFlow, and prints milliseconds a step.

Usage: tf_peer.py WORKLOAD graph|xla SECONDS
"""

import sys
from typing import Any

import keras
import tensorflow as tf
from keras import layers
from timing import ITERATIONS, LEARNING_RATE, LSTMS, MOMENTUM, VOCABULARY, Step, milliseconds

CROSS_ENTROPY = keras.losses.SparseCategoricalCrossentropy(from_logits=True)


def training(model: Any, loss_of: Any, x: Any, y: Any, xla: bool) -> Step:
    model(x)
    weights = [variable.value for variable in model.trainable_variables]
    velocities = [tf.Variable(tf.zeros_like(weight)) for weight in weights]

    def train(x: Any, y: Any) -> Any:
        with tf.GradientTape() as tape:
            loss = loss_of(y, model(x, training=True))
        slopes = tape.gradient(loss, weights)
        for weight, velocity, slope in zip(weights, velocities, slopes, strict=True):
            moved = velocity.assign(MOMENTUM * velocity + tf.convert_to_tensor(slope))
            weight.assign_sub(LEARNING_RATE * moved)
        return loss

    fast = tf.function(train, jit_compile=xla)
    return lambda: float(fast(x, y))


def classes(shape: tuple[int, ...], count: int) -> Any:
    return tf.random.uniform(shape, maxval=count, dtype=tf.int32)


def convolutions(x: Any, *sizes: tuple[int, int]) -> Any:
    for filters, window in sizes:
        x = layers.Conv2D(filters, window, padding="same", use_bias=False)(x)
        x = layers.ReLU()(layers.BatchNormalization(epsilon=1e-5)(x))
    return x


def block(x: Any, *widths: int) -> Any:
    point, narrow, wide, deep_narrow, deep, pooled = widths
    return layers.Concatenate()(
        [
            convolutions(x, (point, 1)),
            convolutions(x, (narrow, 1), (wide, 3)),
            convolutions(x, (deep_narrow, 1), (deep, 3), (deep, 3)),
            convolutions(layers.AveragePooling2D(3, 1, "same")(x), (pooled, 1)),
        ]
    )


def inception_small(xla: bool) -> Step:
    images = keras.Input((28, 28, 1))
    x = layers.MaxPooling2D(3, 2, "same")(convolutions(images, (32, 3)))
    x = block(block(x, 16, 24, 32, 8, 16, 16), 32, 32, 48, 16, 16, 16)
    x = block(layers.MaxPooling2D(3, 2, "same")(x), 48, 48, 64, 16, 32, 32)
    model = keras.Model(images, layers.Dense(10)(layers.GlobalAveragePooling2D()(x)))
    return training(
        model, CROSS_ENTROPY, tf.random.normal((64, 28, 28, 1)), classes((64,), 10), xla
    )


def lstm(name: str, xla: bool) -> Step:
    steps, batch, width, hidden = LSTMS[name]
    model = keras.Sequential(
        [
            layers.Embedding(VOCABULARY, width),
            layers.LSTM(hidden, return_sequences=True),
            layers.Dense(VOCABULARY),
        ]
    )
    tokens, labels = tf.unstack(classes((2, batch, steps), VOCABULARY))
    return training(model, CROSS_ENTROPY, tokens, labels, xla)


def mlp_bn(xla: bool) -> Step:
    model = keras.Sequential(
        [
            layers.Dense(20, "tanh"),
            layers.BatchNormalization(epsilon=1e-5),
            layers.Dense(20, "tanh"),
            layers.Dense(1),
        ]
    )
    angles = tf.random.uniform((10, 1), maxval=6.28)
    return training(model, keras.losses.MeanSquaredError(), angles, tf.sin(angles), xla)


def scalar_loop(xla: bool) -> Step:
    def run(count: Any, a: Any) -> Any:
        return tf.while_loop(lambda i, _: i < count, lambda i, y: (i + 1, y * a + 1), (0, 0.0))[1]

    fast = tf.function(run, jit_compile=xla)
    feeds = tf.constant(ITERATIONS), tf.constant(0.5)
    return lambda: float(fast(*feeds))


if __name__ == "__main__":
    workload, compiles = sys.argv[1], sys.argv[2] == "xla"
    others = {"inception_small": inception_small, "mlp_bn": mlp_bn, "scalar_loop": scalar_loop}
    chosen = lstm(workload, compiles) if workload in LSTMS else others[workload](compiles)
    print(f"{milliseconds(chosen, float(sys.argv[3])):.4g}")
