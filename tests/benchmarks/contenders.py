"""What compare.py times: for each workload, Freshet and its peers as processes."""

import json
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file
from timing import MODEL_WORKLOADS

HERE = Path(__file__).parent
TRANSFORMERS = ["gpt_step", "gpt_long", "generate_1", "generate_8", "sparse_sgd"]
# Of the largest output or the loss, against PyTorch in f32.
TOLERANCES = {"f32": 1e-3, "bf16": 3e-2}


@dataclass
class Run:
    milliseconds: float
    peak_mib: float


@dataclass(frozen=True)
class Contender:
    name: str
    run: Callable[[float], Run]
    always_shown: bool = False


@dataclass
class Contest:
    freshet: Contender
    peers: list[Contender]
    flops: float | None = None
    precision: str = "f32"


def execute(*command: object) -> tuple[str, float]:
    """The output, and the peak in MiB."""
    line = [str(part) for part in command]
    with tempfile.TemporaryFile("w+") as errors:
        with subprocess.Popen(line, stdout=subprocess.PIPE, stderr=errors, text=True) as process:
            output = process.stdout.read() if process.stdout else ""
            _, status, usage = os.wait4(process.pid, 0)
        if status != 0:
            errors.seek(0)
            sys.exit(f"{' '.join(line)} failed:\n{errors.read()[-4000:]}")
    return output, usage.ru_maxrss / 1024


def last_number(*command: object) -> Run:
    output, peak = execute(*command)
    return Run(float(output.split()[-1]), peak)


def script(name: str, *arguments: str, always_shown: bool = False) -> Contender:
    command = sys.executable, HERE / arguments[0], *arguments[1:]
    return Contender(name, lambda seconds: last_number(*command, seconds), always_shown)


def server(name: str, processes: ExitStack, *arguments: object) -> Contender:
    """One that stays between its turns, so that it compiles only once."""
    line = [sys.executable, *map(str, arguments)]
    pipes = subprocess.PIPE
    process = processes.enter_context(subprocess.Popen(line, stdin=pipes, stdout=pipes, text=True))

    def run(seconds: float) -> Run:
        assert process.stdin and process.stdout
        print(seconds, file=process.stdin, flush=True)
        answer = next((x for x in process.stdout if x.startswith("milliseconds")), None)
        peak = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())
        if not answer or not peak:
            sys.exit(f"{' '.join(line)} failed")
        return Run(float(answer.split()[1]), int(peak[1]) / 1024)

    return Contender(name, run)


def ready(servers: list[Contender]) -> list[Contender]:
    """They start side by side, and none may still be starting when one is timed."""
    for each in servers:
        each.run(0)
    return servers


def bench(programs: Path, workload: str, name: str = "Freshet") -> Contender:
    def run(seconds: float) -> Run:
        options = f"filter=^{workload}/", f"min_time={seconds}", "format=json"
        output, peak = execute(programs / "freshet_bench", *(f"--benchmark_{x}" for x in options))
        return Run(json.loads(output)["benchmarks"][0]["median_ms"], peak)

    return Contender(name, run, always_shown=True)


def written_contest(programs: Path, workload: str, quick: bool, processes: ExitStack) -> Contest:
    """Of a workload that is written in each framework."""
    ours = bench(programs, workload)
    if workload == "generate_1_bf16":
        return Contest(ours, [bench(programs, "generate_1", "Freshet, f32")])
    if workload in TRANSFORMERS:
        modes = ["eager", "compiled"] if workload.startswith("gpt") and not quick else ["eager"]
        command = "transformer_peer.py", workload
        return Contest(ours, [script(f"PyTorch, {mode}", *command, mode) for mode in modes])
    is_loop = workload == "scalar_loop"
    others = [
        script("TensorFlow, graph", "tf_peer.py", workload, "graph", always_shown=is_loop),
        script("TensorFlow, XLA", "tf_peer.py", workload, "xla"),
        *([] if "inception" in workload else [script("JAX", "jax_peer.py", workload)]),
    ]
    if is_loop:
        return Contest(ours, others)
    suffixes = {"eager": ""} | ({} if quick else {"compiled": "_compiled"})
    suffixes |= {"cell": "_cell"} if workload.startswith("lstm") else {}
    peers = [
        server(f"PyTorch, {mode}", processes, HERE / "torch_peer.py", workload + suffix, "cpu", "-")
        for mode, suffix in suffixes.items()
    ]
    counted = workload + suffixes.get("cell", "")
    flops = last_number(sys.executable, HERE / "torch_peer.py", counted, "flops").milliseconds
    others = [] if quick or workload == "inception_v4" else others
    return Contest(ours, ready(peers) + others, flops)


def multiplies_bf16() -> bool:
    return re.search(r"\b(avx512_|amx_)?bf16\b", Path("/proc/cpuinfo").read_text()) is not None


def imported_contest(programs: Path, workload: str, quick: bool, processes: ExitStack) -> Contest:
    """Of a model that all take from PyTorch. It ends the program unless their results agree."""
    work = MODEL_WORKLOADS[workload]
    folder = Path(processes.enter_context(tempfile.TemporaryDirectory()))
    peer = HERE / "model_peer.py", workload, folder
    flops = last_number(sys.executable, *peer, "export").milliseconds

    def freshet(name: str, precision: str) -> Contender:
        command = programs / "time_model", folder / "model.onnx", folder / "data", work.mode
        results = folder / f"freshet_{precision}"
        return Contender(name, lambda s: last_number(*command, precision, s, results), True)

    roles = {"eager": "PyTorch, eager"}
    if work.mode == "infer":
        roles["openvino"] = "OpenVINO"
        roles |= {"onnxruntime": "ONNX Runtime"} if work.precision == "f32" else {}
    elif not quick:
        roles["compiled"] = "PyTorch, compiled"
    if work.precision == "bf16" and not multiplies_bf16():
        roles = {}  # they would take minutes for a step, or compute in f32
    peers = ready([server(name, processes, *peer, role) for role, name in roles.items()])
    ours = freshet("Freshet", work.precision)
    ours.run(0)
    expected = load_file(folder / "expected")
    for name in [f"freshet_{work.precision}", *roles]:
        for key, result in load_file(folder / name).items():
            error = np.abs(result - expected[key]).max() / np.abs(expected[key]).max()
            if not error <= TOLERANCES[work.precision]:
                sys.exit(f"{workload}: the {key} result of {name} is off by {error:.2g}")
    if work.precision == "bf16":
        peers.append(freshet("Freshet, f32", "f32"))
    return Contest(ours, peers, flops, work.precision)
