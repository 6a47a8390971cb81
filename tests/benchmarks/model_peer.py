"""Common models, which Freshet imports through ONNX, in PyTorch, ONNX Runtime and OpenVINO.

Usage: model_peer.py WORKLOAD FOLDER export|eager|compiled|onnxruntime|openvino

`export` writes the model, its data and PyTorch's results, and prints a step's FLOPs. The others
write their own results, and then time as many seconds as each line of their input says.
"""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torchvision
from safetensors.numpy import save_file
from timing import LEARNING_RATE, MODEL_WORKLOADS, MOMENTUM, ModelWorkload, serve
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.flop_counter import FlopCounterMode
from torch_peer import convolutions
from transformer_peer import WORDS, Gpt


class UNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        widths = [(3, 16), (16, 32), (32, 64), (64, 128)]
        self.down = nn.ModuleList(convolutions(a, (b, 3), (b, 3)) for a, b in widths)
        self.grow = nn.ModuleList(nn.ConvTranspose2d(b, a, 2, stride=2) for a, b in widths[:0:-1])
        self.up = nn.ModuleList(convolutions(b, (a, 3), (a, 3)) for a, b in widths[:0:-1])
        self.head = nn.Conv2d(16, 4, 1)

    def forward(self, x: Tensor) -> Tensor:
        skips: list[Tensor] = []
        for down in self.down:
            x = down(functional.max_pool2d(x, 2) if skips else x)
            skips.append(x)
        for grow, up, skip in zip(self.grow, self.up, skips[-2::-1], strict=True):
            x = up(torch.cat([grow(x), skip], 1))
        return self.head(x)


def mlp() -> nn.Module:
    hidden = nn.Linear(1024, 2048), nn.ReLU(), nn.Linear(2048, 2048), nn.ReLU()
    return nn.Sequential(*hidden, nn.Linear(2048, 10))


zoo = torchvision.models
# Each with the shape of an example, that of its labels, and the number of classes.
MODELS: dict[str, tuple[Callable[[], nn.Module], tuple[int, ...], tuple[int, ...], int]] = {
    "resnet50": (zoo.resnet50, (3, 224, 224), (), 1000),
    "mobilenet_v2": (lambda: zoo.mobilenet_v2(dropout=0), (3, 224, 224), (), 1000),
    "inception_v3": (
        lambda: zoo.inception_v3(aux_logits=False, init_weights=False),
        *((3, 299, 299), (), 1000),
    ),
    "gpt": (lambda: Gpt(4, 384, 6, 128), (128,), (128,), WORDS),
    "mlp": (mlp, (1024,), (), 10),
    "unet": (UNet, (3, 128, 128), (128, 128), 4),
}


def made(work: ModelWorkload) -> tuple[nn.Module, Tensor, Tensor]:
    """The norms' scales all differ, and are small enough for rounding not to grow with depth."""
    torch.manual_seed(1)
    build, example, labels, classes = MODELS[work.model]
    model, shape = build(), (work.batch, *example)
    x = torch.randint(WORDS, shape) if work.model == "gpt" else torch.randn(shape)
    for name, parameter in model.named_parameters():
        if parameter.dim() == 1:
            parameter.data += 0.05 * torch.randn_like(parameter)
            parameter.data *= 0.2 if name.endswith("bn3.weight") else 1
    return model.eval(), x, torch.randint(classes, (work.batch, *labels))


def torch_step(work: ModelWorkload, compiles: bool, bf16: bool) -> Callable[[], Any]:
    model, x, y = made(work)
    if x.dim() == 4:
        model = model.to(memory_format=torch.channels_last)
        x = x.contiguous(memory_format=torch.channels_last)
    if work.mode == "infer":
        if bf16:
            model, x = model.bfloat16(), x.bfloat16() if x.is_floating_point() else x
        return torch.inference_mode()(lambda: model(x).float().numpy())
    parameters = model.train().parameters()
    optimizer = (
        torch.optim.AdamW(parameters, fused=True)
        if work.mode == "adamw"
        else torch.optim.SGD(parameters, LEARNING_RATE, MOMENTUM, fused=True)
    )

    def loss_of(x: Tensor, y: Tensor) -> Tensor:
        with torch.autocast("cpu", torch.bfloat16, enabled=bf16):
            logits = model(x)
            if logits.dim() == 3:
                logits, y = logits.flatten(0, 1), y.flatten()
            return functional.cross_entropy(logits, y)

    forward = torch.compile(loss_of) if compiles else loss_of

    def step() -> float:
        optimizer.zero_grad()
        loss = forward(x, y)
        loss.backward()
        optimizer.step()
        return float(loss.item())

    return step


def runtime_step(work: ModelWorkload, peer: str, path: Path) -> Callable[[], Any]:
    feeds = {"x": made(work)[1].numpy()}
    threads = torch.get_num_threads()
    if peer == "onnxruntime":
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        session = onnxruntime.InferenceSession(path, options)
        return lambda: session.run(None, feeds)[0]
    import openvino

    hints = {"INFERENCE_PRECISION_HINT": work.precision, "INFERENCE_NUM_THREADS": threads}
    request = openvino.Core().compile_model(path, "CPU", hints).create_infer_request()
    return lambda: request.infer(feeds, share_outputs=True)[0]


def save_results(step: Callable[[], Any], path: Path) -> None:
    save_file({key: np.array(step(), np.float32) for key in ("first", "second")}, path)


def export(work: ModelWorkload, folder: Path) -> int:
    model, x, y = made(work)
    save_file({"x": x.numpy(), "y": y.numpy()}, folder / "data")
    optimize = work.mode == "infer"
    torch.onnx.export(model, (x,), folder / "model.onnx", input_names=["x"], optimize=optimize)
    save_results(torch_step(work, False, False), folder / "expected")
    spelled_out = nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH)
    with FlopCounterMode(display=False) as counter, spelled_out:
        model(x)
    return int(counter.get_total_flops()) * (1 if work.mode == "infer" else 3)


if __name__ == "__main__":
    workload, place, role = MODEL_WORKLOADS[sys.argv[1]], Path(sys.argv[2]), sys.argv[3]
    if role == "export":
        print(export(workload, place))
        sys.exit()
    timed = (
        torch_step(workload, role == "compiled", workload.precision == "bf16")
        if role in ("eager", "compiled")
        else runtime_step(workload, role, place / "model.onnx")
    )
    save_results(timed, place / role)
    serve(timed)
