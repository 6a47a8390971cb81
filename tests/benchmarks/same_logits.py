"""Checks that Freshet gives timm's logits from timm's weights, and exports them unchanged.

Usage: same_logits.py FOLDER_OF_PROGRAMS. Weights that cannot be downloaded are drawn at random.
"""

import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file, save_file

TOLERANCE = 1e-3


def randomize(model: Any, images: torch.Tensor) -> None:
    """Statistics near those of the images keep the activations from dying out or blowing up."""
    norms = [each for each in model.modules() if isinstance(each, torch.nn.BatchNorm2d)]
    for norm in norms:
        norm.weight.uniform_(0.5, 1.5)
        norm.bias.uniform_(0, 1)
        norm.momentum = 1.0
    model.train()(images)
    for norm in norms:
        norm.running_mean *= torch.empty_like(norm.running_mean).uniform_(0.9, 1.1)
        norm.running_var *= torch.empty_like(norm.running_var).uniform_(1, 1.3)


def agrees(programs: Path, name: str, side: int, folder: Path) -> bool:
    model = timm.create_model(name.split(".")[0])
    images = torch.nn.functional.interpolate(torch.randn(4, 3, 12, 12), side, mode="bicubic")
    try:
        weights, kind = hf_hub_download(f"timm/{name}", "model.safetensors"), "pretrained"
        model.load_state_dict(load_file(weights))
    except OSError:
        weights, kind = str(folder / "weights"), "random"
        randomize(model, images)
        save_file(model.state_dict(), weights)
    np.save(folder / "images.npy", images.permute(0, 2, 3, 1).numpy())
    files = [weights, str(folder / "images.npy"), str(folder / "out")]
    subprocess.run([str(programs / "dump_logits"), name.split(".")[0], *files], check=True)
    expected = model.eval()(images)
    error = float((load_file(folder / "out")["logits"] - expected).abs().max())
    spread = float(expected.std(dim=0).mean())
    model.load_state_dict(load_file(folder / "out.weights"))
    print(f"{name}, {kind}: off by {error:.1e}, where images differ by {spread:.2f}", flush=True)
    return error <= TOLERANCE and bool(torch.equal(model(images), expected))


if __name__ == "__main__":
    torch.manual_seed(0)
    models = {"inception_v3.tf_in1k": 299, "inception_v4.tf_in1k": 299, "resnet18.a1_in1k": 224}
    with tempfile.TemporaryDirectory() as scratch, torch.no_grad():
        outcomes = [agrees(Path(sys.argv[1]), *each, Path(scratch)) for each in models.items()]
    sys.exit(0 if all(outcomes) else "Freshet and timm do not agree")
