"""Runs ONNX's node tests through the `freshet` command, and fails if any gives a wrong value.

Each is run as it is. One that passes is also converted, with its inputs left as inputs where it can
be, to a saved graph that is run again, and to ONNX that ONNX Runtime runs.
"""

import argparse
import collections
import re
import subprocess
import sys
import tempfile
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnx.backend.test.case import node

FEWEST = 1700
Case = Any


def arrays(values: list[Any]) -> list[np.ndarray]:
    return [
        onnx.numpy_helper.to_array(v) if isinstance(v, onnx.TensorProto) else np.asarray(v)
        for v in values
    ]


def difference(case: Case, actual: list[np.ndarray], ulps: int = 0) -> str:
    """By the rules of ONNX's own runner, with `ulps` of the largest value; empty if they agree."""
    for got, wanted in zip(actual, arrays(case.data_sets[0][1]), strict=True):
        rtol = case.rtol
        if wanted.dtype.name == "bfloat16":
            got, wanted, rtol = got.astype(np.float32), wanted.astype(np.float32), max(rtol, 2**-6)
        if (got.dtype, got.shape) != (wanted.dtype, wanted.shape):
            return f"{got.dtype}{got.shape} for {wanted.dtype}{wanted.shape}"
        if wanted.dtype.kind != "f":
            if not np.array_equal(got, wanted):
                return f"{got.ravel()[:8]} for {wanted.ravel()[:8]}"
            continue
        largest = np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
        atol = case.atol + (ulps * float(np.spacing(largest)) if ulps else 0)
        if not (close := np.isclose(got, wanted, rtol, atol, equal_nan=True)).all():
            return f"{got[~close][:4]} for {wanted[~close][:4]}"
    return ""


class Runner:
    def __init__(self, command: Path, case: Case, folder: Path) -> None:
        self.command, self.case, self.folder = command, case, folder
        self.model = folder / "model.onnx"
        onnx.save(case.model, self.model)
        self.feeds = {}
        for port, value in zip(case.model.graph.input, case.data_sets[0][0], strict=True):
            if port.type.HasField("tensor_type"):
                self.feeds[port.name] = arrays([value])[0]
        self.inputs = []
        for i, (name, value) in enumerate(self.feeds.items()):
            np.save(folder / f"{i}.npy", value)
            self.inputs += ["--input", f"{name}={folder}/{i}.npy"]

    def call(self, *arguments: object) -> str:
        """The error, if any."""
        line = [str(part) for part in (self.command, *arguments, "--threads", 1)]
        done = subprocess.run(line, capture_output=True, text=True, timeout=60)
        if done.returncode not in (0, 1):
            raise RuntimeError(f"{self.case.name} ended with {done.returncode}: {done.stderr}")
        return done.stderr.replace(str(self.folder), "").strip() if done.returncode else ""

    def run(self, model: Path) -> tuple[str, str]:
        results = self.folder / model.suffix
        if error := self.call("run", model, *self.inputs, "--output-dir", results):
            # Only an import may refuse, or the command's rule on random numbers.
            return "refused" if re.search("cannot import|draws random", error) else "WRONG", error
        names = [port.name for port in self.case.model.graph.output]
        wrong = difference(self.case, [np.load(f"{results}/{name}.npy") for name in names])
        return "WRONG" if wrong else "passed", wrong

    def saved(self) -> tuple[str, str]:
        path = self.folder / "model.freshet"
        error = self.call("convert", self.model, path)
        return ("refused", error) if error else self.run(path)

    def exported(self) -> tuple[str, str]:
        path = self.folder / "exported.onnx"
        if error := self.call("convert", self.model, path):
            return "refused", error
        try:
            onnx.checker.check_model(path, full_check=True)
            options = onnxruntime.SessionOptions()
            options.intra_op_num_threads, options.log_severity_level = 1, 4
            results = onnxruntime.InferenceSession(path, options).run(None, self.feeds)
        except Exception as error:
            return "WRONG", str(error)
        wrong = difference(self.case, results, ulps=2)  # for ONNX Runtime's own rounding
        return "WRONG" if wrong else "passed", wrong


def outcomes(command: Path, case: Case, ways: list[str]) -> dict[str, tuple[str, str]]:
    with tempfile.TemporaryDirectory() as folder:
        runner = Runner(command, case, Path(folder))
        found = {"imported": runner.run(runner.model)}
        for way in ways if found["imported"][0] == "passed" else []:
            # ONNX Runtime cannot be fed bfloat16 from NumPy.
            if way == "saved" or "elem_type: 16" not in str(case.model.graph):
                found[way] = getattr(runner, way)()
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("programs", type=Path, help="the folder that has `freshet`")
    parser.add_argument("--only", default="", help="a pattern for the tests' names")
    parser.add_argument("--also", nargs="*", default=["saved", "exported"])
    parser.add_argument("--refusals", action="store_true", help="list those too")
    flags = parser.parse_args()
    warnings.simplefilter("ignore")
    cases = [case for case in node.collect_testcases(None) if re.search(flags.only, case.name)]
    counts: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)
    with ThreadPoolExecutor(2) as pool:
        every = pool.map(lambda c: outcomes(flags.programs / "freshet", c, flags.also), cases)
        for case, found in zip(cases, every, strict=True):
            for way, (verdict, why) in found.items():
                counts[way][verdict] += 1
                if verdict == "WRONG" or (verdict == "refused" and flags.refusals):
                    print(f"{verdict} {way} {case.name}: {why[:300]}", flush=True)
    for way, count in counts.items():
        print(
            f"{way}: {count['passed']} passed, {count['refused']} refused, {count['WRONG']} wrong"
        )
    is_short = not flags.only and counts["imported"]["passed"] < FEWEST
    sys.exit(is_short or any(count["WRONG"] for count in counts.values()))


if __name__ == "__main__":
    main()
