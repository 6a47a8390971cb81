"""Checks that exported models pass ONNX's checker, and give Freshet's outputs in ONNX Runtime.

Usage: same_exports.py FOLDER_OF_PROGRAMS.
"""

import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from safetensors import safe_open


def compare(actual: Any, expected: Any, tolerance: float) -> None:
    """The tolerance is relative to the largest value. A negative one leaves the values out."""
    if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
        raise ValueError(f"{actual.dtype}{actual.shape} is not {expected.dtype}{expected.shape}")
    if tolerance < 0:
        return
    if expected.dtype.kind != "f":
        np.testing.assert_array_equal(actual, expected)
        return
    largest = float(np.abs(expected[np.isfinite(expected)]).max(initial=0))
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * largest)


def check_sizes(session: Any, arrays: dict[str, Any]) -> None:
    """Every declared size is right, and a symbol has one value."""
    symbols: dict[str, int] = {}
    for value in session.get_inputs() + session.get_outputs():
        for declared, size in zip(value.shape, arrays[value.name].shape, strict=True):
            if size != (
                symbols.setdefault(declared, size) if isinstance(declared, str) else declared
            ):
                raise ValueError(f"{value.name} is {arrays[value.name].shape}, not {value.shape}")


def check(model: Path, runs: list[Path]) -> None:
    onnx.checker.check_model(model, full_check=True)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    if not runs:
        raise ValueError("it has no inputs to try")
    for run in runs:
        with safe_open(run, "numpy") as file:
            arrays = {name: file.get_tensor(name) for name in file.offset_keys()}
            tolerance = float(file.metadata()["tolerance"])
        check_sizes(session, arrays)
        outputs = session.run(None, {each.name: arrays[each.name] for each in session.get_inputs()})
        for output, actual in zip(session.get_outputs(), outputs, strict=True):
            compare(actual, arrays[output.name], tolerance)


def check_all(folder: Path) -> bool:
    runs: dict[str, list[Path]] = {}
    for run in folder.glob("*.safetensors"):
        runs.setdefault(run.name.split(".")[0], []).append(run)
    models = sorted(folder.glob("*.onnx"))
    failures = 0
    for model in models:
        try:
            check(model, runs.get(model.stem, []))
        except Exception as error:  # ONNX Runtime's errors have no common base
            failures += 1
            print(f"{model.stem}: {' '.join(str(error).split())[:400]}", flush=True)
    print(f"{len(models) - failures} of {len(models)} models agree")
    return len(models) > 0 and failures == 0


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        subprocess.run([str(Path(sys.argv[1]) / "dump_exports"), scratch], check=True)
        sys.exit(0 if check_all(Path(scratch)) else "ONNX Runtime and Freshet do not agree")
