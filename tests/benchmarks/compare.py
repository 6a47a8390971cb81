"""Times Freshet and its peers in turn on the same cores, and prints the ratios as a table.

Each peer of a workload is tried once. The fastest, and any that the table always shows, then take
turns with Freshet. Every run is a process of its own, whose peak resident memory is noted.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

HERE = Path(__file__).parent
TRANSFORMERS = ["gpt_step", "gpt_long", "generate_1", "generate_8", "sparse_sgd"]


@dataclass(frozen=True)
class Peer:
    name: str
    arguments: tuple[str, ...]
    always_shown: bool = False


@dataclass
class Run:
    milliseconds: float
    peak_mib: float


def peers_of(workload: str, compiles_v4: bool) -> list[Peer]:
    def torch(name: str, suffix: str = "", always_shown: bool = False) -> Peer:
        return Peer(f"PyTorch, {name}", ("torch_peer.py", workload + suffix, "cpu"), always_shown)

    if workload in TRANSFORMERS:
        modes = ["eager", "compiled"] if workload.startswith("gpt") else ["eager"]
        return [Peer(f"PyTorch, {m}", ("transformer_peer.py", workload, m), True) for m in modes]
    is_loop = workload == "scalar_loop"
    tensorflow = [
        Peer("TensorFlow, graph", ("tf_peer.py", workload, "graph"), always_shown=is_loop),
        Peer("TensorFlow, XLA", ("tf_peer.py", workload, "xla")),
    ]
    jax = Peer("JAX", ("jax_peer.py", workload))
    if is_loop:
        return [*tensorflow, jax]
    if workload.startswith("lstm"):
        return [torch("fused", always_shown=True), torch("cell", "_cell"), *tensorflow, jax]
    compiled = torch("compiled", "_compiled")
    if workload == "inception_v4":
        return [torch("eager", always_shown=True)] + ([compiled] if compiles_v4 else [])
    return [torch("eager"), compiled, *tensorflow] + ([jax] if workload == "mlp_bn" else [])


def execute(command: list[str]) -> tuple[str, float]:
    """The output, and the peak in MiB."""
    with tempfile.TemporaryFile("w+") as errors:
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=errors, text=True) as process:
            output = process.stdout.read() if process.stdout else ""
            _, status, usage = os.wait4(process.pid, 0)
        if status != 0:
            errors.seek(0)
            sys.exit(f"{' '.join(command)} failed:\n{errors.read()[-4000:]}")
    return output, usage.ru_maxrss / 1024


def run_freshet(programs: Path, workload: str, seconds: float) -> Run:
    options = f"filter=^{workload}/", f"min_time={seconds}", "format=json"
    command = [str(programs / "freshet_bench"), *(f"--benchmark_{each}" for each in options)]
    output, peak = execute(command)
    return Run(json.loads(output)["benchmarks"][0]["median_ms"], peak)


def run_peer(peer: Peer, seconds: float) -> Run:
    script, *arguments = peer.arguments
    output, peak = execute([sys.executable, str(HERE / script), *arguments, str(seconds)])
    return Run(float(output.split()[-1]), peak)


def row(workload: str, peer: Peer, pairs: list[tuple[Run, Run]]) -> str:
    ratios = [theirs.milliseconds / ours.milliseconds for ours, theirs in pairs]
    sides = list(zip(*pairs, strict=True))
    times = [statistics.median(run.milliseconds for run in side) for side in sides]
    peaks = [max(run.peak_mib for run in side) for side in sides]
    return (
        f"| `{workload}` | {peer.name} | {times[0]:.4g} | {times[1]:.4g} "
        f"| {statistics.median(ratios):.2f} ({min(ratios):.2f}–{max(ratios):.2f}) "
        f"| {peaks[0]:.0f} | {peaks[1]:.0f} |"
    )


def compare(workload: str, options: argparse.Namespace) -> list[str]:
    trials = {}
    for peer in peers_of(workload, options.compile_v4):
        trials[peer] = run_peer(peer, options.seconds).milliseconds
        print(f"{workload}: {peer.name} takes {trials[peer]:.4g} ms", flush=True)
    rows = []
    for peer, milliseconds in trials.items():
        if peer.always_shown or milliseconds == min(trials.values()):
            pairs = [
                (
                    run_freshet(options.programs, workload, options.seconds),
                    run_peer(peer, options.seconds),
                )
                for _ in range(options.rounds)
            ]
            rows.append(row(workload, peer, pairs))
            print(rows[-1], flush=True)
    return rows


def use_cores(threads: int) -> None:
    """Every process that this one starts gets these cores, and as many threads."""
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:threads])
    count = str(len(os.sched_getaffinity(0)))
    for name in "FRESHET_THREADS", "OMP_NUM_THREADS", "TF_NUM_INTRAOP_THREADS":
        os.environ[name] = count
    os.environ.update(CUDA_VISIBLE_DEVICES="", JAX_PLATFORMS="cpu", FRESHET_DEVICE="cpu:0")


def main() -> None:
    workloads = ["inception_small", "inception_v4", "lstm", "lstm_small", "mlp_bn", "scalar_loop"]
    workloads += TRANSFORMERS
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("programs", type=Path, help="the folder of freshet_bench and dump_step")
    parser.add_argument("--workloads", nargs="+", choices=workloads, default=workloads)
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=2, help="of each run")
    parser.add_argument("--compile-v4", action="store_true", help="it takes many minutes")
    options = parser.parse_args()
    if min(options.threads, options.rounds, options.seconds) <= 0:
        parser.error("threads, rounds and seconds must be positive")
    use_cores(options.threads)
    print(execute([sys.executable, str(HERE / "same_gradients.py"), str(options.programs)])[0])
    rows = [line for workload in options.workloads for line in compare(workload, options)]
    print("\n| workload | peer | Freshet, ms | peer, ms | speed-up (range) | MiB | peer's MiB |")
    print("| --- " * 7 + "|", *rows, sep="\n")


if __name__ == "__main__":
    main()
