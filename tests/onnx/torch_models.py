"""Common architectures in PyTorch, and their exports by both of its exporters."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
import torchvision
import transformers
from torch import nn

Inputs = dict[str, torch.Tensor]


class UNet(nn.Module):
    """It goes up once by interpolation, and twice by a transposed convolution."""

    def __init__(self) -> None:
        super().__init__()

        def block(inputs: int, outputs: int) -> nn.Module:
            return nn.Sequential(
                *(nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU()),
                *(nn.Conv2d(outputs, outputs, 3, padding=1), nn.GroupNorm(4, outputs), nn.SiLU()),
            )

        self.down = nn.ModuleList(block(*w) for w in [(3, 16), (16, 32), (32, 64), (64, 128)])
        self.grow = nn.ModuleList(
            [nn.Sequential(nn.Upsample(scale_factor=2, mode="bilinear"), nn.Conv2d(128, 64, 1))]
            + [nn.ConvTranspose2d(2 * w, w, 2, stride=2) for w in (32, 16)]
        )
        self.up = nn.ModuleList(block(2 * w, w) for w in (64, 32, 16))
        self.head = nn.Conv2d(16, 5, 1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        skips: list[torch.Tensor] = []
        for down in self.down:
            x = down(nn.functional.max_pool2d(x, 2) if skips else x)
            skips.append(x)
        for grow, up, skip in zip(self.grow, self.up, skips[-2::-1], strict=True):
            x = up(torch.cat([grow(x), skip], 1))
        return self.head(x)


class Tagger(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.words = nn.Embedding(1000, 48)
        self.lstm = nn.LSTM(48, 64, num_layers=2, bidirectional=True, batch_first=True)
        self.head = nn.Linear(128, 9)

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        return self.head(self.lstm(self.words(ids))[0])


class Pretrained(nn.Module):
    def __init__(self, kind: str, name: str) -> None:
        super().__init__()
        self.model = getattr(transformers, kind).from_pretrained(name)
        self.model.config.use_cache = False

    def forward(self, x: torch.Tensor, mask: torch.Tensor | None = None) -> torch.Tensor:
        return (self.model(x) if mask is None else self.model(x, attention_mask=mask))[0]


def images(side: int) -> Callable[[int], Inputs]:
    return lambda batch: {"images": torch.randn(batch, 3, side, side)}


def padded_tokens(batch: int) -> Inputs:
    """The length goes with the batch size, so that both vary."""
    length = 9 + 4 * batch
    mask = torch.arange(length) < length - 3 * torch.arange(batch)[:, None]
    return {"ids": torch.randint(1000, (batch, length)), "mask": mask.long()}


@dataclass
class Case:
    build: Callable[[], nn.Module]
    inputs: Callable[[int], Inputs]

    def model(self) -> nn.Module:
        """Random weights are all made to differ, and norms get statistics that fit them."""
        torch.manual_seed(1)
        model = self.build()
        if isinstance(model, Pretrained):
            return model.eval()
        with torch.no_grad():
            for parameter in model.parameters():
                parameter += (parameter.dim() < 2 or parameter.min() == parameter.max()) * (
                    0.1 * torch.randn_like(parameter)
                )
            for module in model.modules():
                if isinstance(module, nn.BatchNorm2d):
                    module.momentum = 1.0
            model.train()(*self.inputs(8).values())
        return model.eval()


zoo = torchvision.models
CASES = {
    "resnet50": Case(zoo.resnet50, images(224)),
    "mobilenet_v3": Case(zoo.mobilenet_v3_large, images(224)),
    "efficientnet": Case(zoo.efficientnet_b0, images(224)),
    "convnext": Case(zoo.convnext_tiny, images(224)),
    "inception_v3": Case(
        lambda: zoo.inception_v3(aux_logits=False, init_weights=False), images(299)
    ),
    "unet": Case(UNet, images(64)),
    "vit": Case(
        lambda: Pretrained("ViTForImageClassification", "google/vit-base-patch16-224"), images(224)
    ),
    "bert": Case(lambda: Pretrained("BertModel", "google-bert/bert-base-uncased"), padded_tokens),
    "gpt2": Case(lambda: Pretrained("GPT2LMHeadModel", "openai-community/gpt2"), padded_tokens),
    "lstm": Case(Tagger, lambda batch: {"ids": torch.randint(1000, (batch, 12))}),
}


def exports(name: str, model: nn.Module, folder: Path) -> dict[str, Path]:
    """As each exporter writes it by default, and with the norms and weights left as they are."""
    kinds = ["script", "script_unfolded", "dynamo_unfolded", "dynamo"]
    paths = {kind: folder / f"{name}.{kind}.onnx" for kind in kinds}
    # Random weights differ between versions of PyTorch, so those of the exports are kept too.
    weights = folder / f"{name}.pt"
    if weights.exists():
        model.load_state_dict(torch.load(weights))
        return paths
    inputs = CASES[name].inputs(2)
    axes = {0: "batch", 1: "length"} if "mask" in inputs else {0: "batch"}
    example = (model, tuple(inputs.values()))
    names = {"input_names": list(inputs), "output_names": ["output"]}
    for kind in kinds[:2]:
        torch.onnx.export(
            *example,
            paths[kind],
            **names,
            dynamo=False,
            dynamic_axes=dict.fromkeys(inputs, axes),
            do_constant_folding=kind == "script",
        )
    program = torch.onnx.export(
        *example, **names, dynamic_shapes=[axes] * len(inputs), optimize=False, verbose=False
    )
    program.save(paths["dynamo_unfolded"], external_data=True)
    program.optimize()
    program.save(paths["dynamo"], external_data=True)
    torch.save(model.state_dict(), weights)
    return paths
