"""Compares imported models with ONNX Runtime's outputs and with PyTorch's gradients."""

import argparse
import copy
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import torch
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file, save_file
from torch_models import CASES, Inputs, exports, padded_tokens

OUTPUT_TOLERANCE = 1e-4
# Relative to each gradient's length. Rounding moves some inputs of a ReLU across 0, so in f32 the
# limit is a few times what PyTorch's f64 differs by from its own f32, or from itself on images that
# are off by Winograd's error. Where that is large, f64 is checked too.
GRADIENT_TOLERANCE = 1e-4
TIMES_PYTORCHS = 3
WINOGRADS_ERROR = 1e-5
Arrays = dict[str, np.ndarray]


def freshet(programs: Path, model: Path, inputs: Arrays, folder: Path) -> Arrays:
    save_file(inputs, folder / "inputs")
    subprocess.run(
        [programs / "dump_import", model, folder / "inputs", folder / "results"], check=True
    )
    return load_file(folder / "results")


def output_error(programs: Path, model: Path, batches: list[Arrays], folder: Path) -> float:
    runtime = onnxruntime.InferenceSession(model)
    errors = []
    for inputs in batches:
        wanted = runtime.run(None, inputs)[0]
        got = freshet(programs, model, inputs, folder)["output"]
        assert got.shape == wanted.shape
        errors.append(np.abs(got - wanted).max() / np.abs(wanted).max())
    return float(np.max(errors))


def gradients(model: torch.nn.Module, inputs: Inputs, upstream: torch.Tensor) -> Arrays:
    own = copy.deepcopy(model).to(upstream.dtype)
    given = [x.to(upstream.dtype) if x.is_floating_point() else x for x in inputs.values()]
    own(*given).backward(upstream)
    return {name: p.grad.numpy() for name, p in own.named_parameters() if p.grad is not None}


def as_parameter(
    stored: np.ndarray, gradient: np.ndarray, parameter: np.ndarray
) -> np.ndarray | None:
    """The gradient of `parameter`, if the initializer is that, transposed or with a norm in it."""
    if stored.ndim == 2 and np.array_equal(stored.T, parameter):
        return gradient.T
    if stored.shape != parameter.shape:
        return None
    if np.array_equal(stored, parameter) or stored.ndim < 3:
        return gradient if np.array_equal(stored, parameter) else None
    within = tuple(range(1, stored.ndim))
    scale = (stored * parameter).sum(within, keepdims=True) / (parameter**2).sum(
        within, keepdims=True
    )
    return gradient * scale if np.allclose(parameter * scale, stored, 1e-4, 1e-9) else None


def found_gradients(path: Path, results: Arrays, parameters: Arrays) -> Arrays:
    """By the parameters' names. Exporters rename what they fold."""
    graph = onnx.load(path).graph
    filters = {node.input[1] for node in graph.node if node.op_type.startswith("Conv")}
    stored = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}
    for node in graph.node:
        if node.op_type == "Identity" and node.input[0] in stored:
            stored[node.output[0]] = stored[node.input[0]]
    found: Arrays = {}
    for name, value in stored.items():
        if (gradient := results.get(f"gradient:{name}")) is None:
            continue
        if name in filters:
            gradient = np.moveaxis(gradient, (-1, -2), (0, 1))
        for key in [name] if name in parameters else parameters:
            if (own := as_parameter(value, gradient, parameters[key])) is not None:
                found[key] = found.get(key, 0) + own
    return found


def in_f64(path: Path, folder: Path) -> Path:
    model = onnx.load(path)
    graph, single, double = model.graph, onnx.TensorProto.FLOAT, onnx.TensorProto.DOUBLE
    attributes = [attribute for node in graph.node for attribute in node.attribute]
    for tensor in [*graph.initializer, *(attribute.t for attribute in attributes)]:
        if tensor.data_type == single:
            wide = onnx.numpy_helper.to_array(tensor).astype(np.float64)
            tensor.CopyFrom(onnx.numpy_helper.from_array(wide, tensor.name))
    for attribute in attributes:
        if attribute.name == "to" and attribute.i == single:
            attribute.i = double
    graph.input[0].type.tensor_type.elem_type = double
    onnx.save(model, folder / "f64.onnx")
    return folder / "f64.onnx"


def check(programs: Path, name: str, folder: Path) -> bool:
    model = CASES[name].model()
    paths = exports(name, model, folder)
    batches = [CASES[name].inputs(size) for size in (1, 3)]
    arrays = [{key: x.numpy() for key, x in batch.items()} for batch in batches]
    upstream = torch.randn(model(*batches[1].values()).shape)
    wanted = gradients(model, batches[1], upstream.double())
    narrow = gradients(model, batches[1], upstream)
    parameters = {key: p.detach().numpy() for key, p in model.named_parameters() if key in wanted}
    # Some gradients, such as that of the keys' bias, are zero but for rounding.
    least = 1e-3 * np.median([np.linalg.norm(g) for g in wanted.values()])

    def error(found: Arrays) -> float:
        each = [
            np.linalg.norm(g - wanted[key]) / max(np.linalg.norm(wanted[key]), least)
            for key, g in found.items()
        ]
        return float(np.max(each))

    nudged = {
        key: x + WINOGRADS_ERROR * torch.randn_like(x) if x.is_floating_point() else x
        for key, x in batches[1].items()
    }
    noise = max(error(narrow), error(gradients(model, nudged, upstream.double())))
    allowed = max(GRADIENT_TOLERANCE, TIMES_PYTORCHS * noise)
    good = True
    for kind, path in paths.items():
        outputs = output_error(programs, path, arrays, folder)
        results = freshet(programs, path, arrays[1] | {"upstream": upstream.numpy()}, folder)
        found = found_gradients(path, results, parameters)
        is_whole = len(found) == len(wanted) or not kind.endswith("unfolded")
        is_good = outputs < OUTPUT_TOLERANCE and error(found) < allowed and is_whole
        good = good and is_good
        print(
            f"{name:13} {kind:16} outputs {outputs:.1e}, {len(found):3} of {len(wanted):3} "
            f"gradients {error(found):.1e} (PyTorch's own: {noise:.1e})"
            f"{'' if is_good else ' FAILED'}",
            flush=True,
        )
    if allowed < 10 * GRADIENT_TOLERANCE:
        return good
    wanted = gradients(model, batches[0], upstream[:1].double())
    wide = {"images": arrays[0]["images"], "upstream": upstream[:1].numpy()}
    wide = {key: x.astype(np.float64) for key, x in wide.items()}
    for kind in ("script_unfolded", "dynamo_unfolded"):
        results = freshet(programs, in_f64(paths[kind], folder), wide, folder)
        worst = error(found_gradients(paths[kind], results, parameters))
        good = good and worst < GRADIENT_TOLERANCE
        print(f"{name:13} {kind:16} gradients in f64 {worst:.1e}", flush=True)
    return good


def check_public_file(programs: Path, folder: Path) -> bool:
    path = Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
    batches = []
    for size in (1, 3):
        ids, mask = (x.numpy() for x in padded_tokens(size).values())
        batches.append({"input_ids": ids, "attention_mask": mask, "token_type_ids": ids % 2})
    error = output_error(programs, path, batches, folder)
    print(f"Xenova/all-MiniLM-L6-v2        outputs {error:.1e}")
    return error < OUTPUT_TOLERANCE


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("programs", type=Path, help="the folder that has dump_import")
    parser.add_argument("folder", type=Path, help="where the exported models are kept")
    parser.add_argument("--only", nargs="*", default=list(CASES), choices=CASES)
    flags = parser.parse_args()
    warnings.simplefilter("ignore")
    flags.folder.mkdir(parents=True, exist_ok=True)
    results = [check(flags.programs, name, flags.folder) for name in flags.only]
    sys.exit(not (check_public_file(flags.programs, flags.folder) and all(results)))


if __name__ == "__main__":
    main()
