"""Checks that Freshet and PyTorch give the same loss and gradients from the same weights.

Usage: same_gradients.py FOLDER_OF_PROGRAMS. PyTorch computes in f64, as the truth, and in f32, to
show how much of the difference is rounding.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch_peer import WORKLOADS

# For the loss, and for the norm of each gradient's error over the gradient's own. Each is a few
# times what is measured.
LOSS_TOLERANCE = 1e-6
GRADIENT_TOLERANCES = {"inception_small": 5e-5, "lstm": 5e-6}


def dump(programs: Path, workload: str) -> list[Tensor]:
    """The inputs, the labels, the loss, each weight, and then each gradient."""
    with tempfile.NamedTemporaryFile() as file:
        command = [str(programs / "dump_step"), workload, file.name]
        lines = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
        shapes = [tuple(map(int, line.split())) for line in lines.splitlines()]
        flat = torch.from_numpy(np.fromfile(file.name))
    parts = flat.split([int(np.prod(shape)) for shape in shapes])
    return [part.reshape(shape) for part, shape in zip(parts, shapes, strict=True)]


def in_torch_layout(workload: str, tensors: list[Tensor], second_bias: float) -> list[Tensor]:
    """PyTorch's LSTM adds two biases; the second is the first times `second_bias`."""
    if workload == "lstm":
        table, kernel, bias, logits, offset = tensors
        width = table.shape[1]
        recurrent = [kernel[:width].T, kernel[width:].T, bias, bias * second_bias]
        return [table, *recurrent, logits.T, offset]
    return [each.permute(3, 2, 0, 1) if each.dim() == 4 else each.t() for each in tensors]


def torch_step(
    workload: str, x: Tensor, y: Tensor, weights: list[Tensor], dtype: torch.dtype
) -> list[Tensor]:
    work = WORKLOADS[workload]()
    model = work.model.to(dtype)
    for parameter, weight in zip(model.parameters(), weights, strict=True):
        parameter.data.copy_(weight.reshape(parameter.shape))
    inputs = x.long() if workload == "lstm" else x.permute(0, 3, 1, 2).to(dtype)
    loss = work.loss(model(inputs), y.long().flatten())
    return [loss.detach(), *torch.autograd.grad(loss, list(model.parameters()))]


def errors(results: list[Tensor], truth: list[Tensor]) -> tuple[float, float]:
    """Of the loss, and of the worst gradient."""
    each = torch.stack([(a - b).norm() / b.norm() for a, b in zip(results, truth, strict=True)])
    return float(each[0]), float(each[1:].max())


def agrees(programs: Path, workload: str) -> bool:
    x, y, loss, *rest = dump(programs, workload)
    weights = in_torch_layout(workload, rest[: len(rest) // 2], 0)
    ours = [loss, *in_torch_layout(workload, rest[len(rest) // 2 :], 1)]
    truth = torch_step(workload, x, y, weights, torch.float64)
    loss_error, gradient_error = errors(ours, truth)
    own = errors(torch_step(workload, x, y, weights, torch.float32), truth)
    print(
        f"{workload}: against PyTorch in f64, the loss is off by {loss_error:.1e} and the worst of "
        f"{len(weights)} gradients by {gradient_error:.1e}; "
        f"PyTorch in f32: {own[0]:.1e}, {own[1]:.1e}"
    )
    return loss_error <= LOSS_TOLERANCE and gradient_error <= GRADIENT_TOLERANCES[workload]


if __name__ == "__main__":
    outcomes = [agrees(Path(sys.argv[1]), name) for name in GRADIENT_TOLERANCES]
    sys.exit(0 if all(outcomes) else "Freshet and PyTorch do not agree")
