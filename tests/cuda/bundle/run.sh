#!/usr/bin/env bash
# Tests and times Freshet on this machine's first GPU, within 8 minutes, and prints one table.
#
# Usage: run.sh [FOLDER FOR THE LOGS]. The status is 0 if all passed, 77 without a GPU, and else 1.
# It needs a driver, and CUDA 13 with cuDNN 9 from the toolkit or NVIDIA's Python wheels. Without
# compute-sanitizer or PyTorch, their rows say so. PYTHON names the interpreter, and DEVICE=cpu
# times the CPU instead.
set -uo pipefail
here=$(cd "$(dirname "$0")" && pwd)
logs=${1:-$here/logs}
python=${PYTHON:-python3}
device=${DEVICE:-gpu}
readonly limit=470
mkdir -p "$logs"
: >"$logs/table.txt"

row() { printf '%-38s %s\n' "$1" "$2" >>"$logs/table.txt"; }

finish() {
  ! grep -hs -m1 'slow kernel' "$logs"/*.log >"$logs/slow.txt" || row cuDNN "FAILED: $(head -1 "$logs/slow.txt")"
  row "seconds in all" "$SECONDS"
  cat "$logs/table.txt"
  ! grep -q 'FAILED' "$logs/table.txt" || exit 1
  exit "$1"
}

# Runs a command for at most that many seconds of those that are left.
within() {
  local seconds=$(($1 < limit - SECONDS ? $1 : limit - SECONDS))
  shift
  ((seconds > 0)) || return 124
  timeout --kill-after=3 "$seconds" "$@"
}

# The wheels come first: their cuDNN goes with their cuBLAS. Only Freshet's programs get this path.
folders=$("$python" - 2>/dev/null <<'END'
import glob, sys
print(*(lib for site in sys.path if site for lib in glob.glob(site + "/nvidia/*/lib")), sep=":")
END
)
for root in "${CUDA_HOME:-}" "$(dirname "$(command -v nvcc || echo /)")/.." /usr/local/cuda; do
  [ -d "$root/lib64" ] && folders+=":$root/lib64" && PATH+=":$root/bin"
done
freshet=(env "LD_LIBRARY_PATH=$here/lib:${folders#:}${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}")

missing=$("${freshet[@]}" ldd "$here/bin/gpu_tests" 2>&1 | awk '/not found/ { printf "%s ", $1 }')
if [ -n "$missing" ]; then
  row libraries "FAILED: cannot find $missing"
  finish 1
fi

# Runs a command, and makes a row of its outcome and of the last line that matches a pattern.
check() {
  local name=$1 seconds=$2 pattern=$3 log="$logs/${1//[^a-zA-Z0-9]/_}.log" outcome
  shift 3
  within "$seconds" "${freshet[@]}" "$@" >"$log" 2>&1
  case $? in
    0) outcome=passed ;;
    124 | 137) outcome="FAILED: out of time" ;;
    *) outcome=FAILED ;;
  esac
  row "$name" "$outcome  $(grep -E "$pattern" "$log" | tail -1)"
}

gtest() { check "tests: $1" 170 'PASSED|FAILED TEST' "$here/bin/gpu_tests" --gtest_filter="$2"; }

sanitize() {
  if ! command -v compute-sanitizer >/dev/null; then
    row "compute-sanitizer: $1" "skipped: it is not installed"
    return
  fi
  check "compute-sanitizer: $1" 90 'SUMMARY' compute-sanitizer --tool "$1" --error-exitcode 1 \
    --report-api-errors no "$here/bin/gpu_tests" --gtest_filter="$2"
}

# Freshet's workload, and then PyTorch's. Each is run twice, in turn, and its better time counts.
compare() {
  local ours=() theirs=()
  for _ in 1 2; do
    ours+=("$(within 40 "${freshet[@]}" FRESHET_DEVICE="$device" "$here/bin/freshet_bench" \
      --benchmark_filter="^$1/" --benchmark_format=csv 2>>"$logs/benchmarks.log" |
      awk -F, '/real_time"/ { print $3 }')")
    theirs+=("$(within 60 "$python" "$here/torch_peer.py" "$2" "${device/gpu/cuda}" 1 \
      2>>"$logs/benchmarks.log")")
  done
  row "speed: $1, against $2" "$(awk -v ours="${ours[*]}" -v theirs="${theirs[*]}" '
    function best(text, t) { return split(text, t) == 2 && t[2] < t[1] ? t[2] : t[1] }
    BEGIN {
      a = best(ours); b = best(theirs)
      if (a <= 0) print "FAILED, or out of time"
      else if (b <= 0) printf "%.4g ms; PyTorch did not run\n", a
      else printf "%.4g ms, PyTorch %.4g ms: %.2f times as fast\n", a, b, b / a
    }')"
}

why=$(within 60 "${freshet[@]}" "$here/bin/gpu_tests" --gtest_filter=Gpu.IsTheDefaultDevice 2>&1)
if [ $? -eq 77 ]; then
  row GPU "none, so its tests are skipped: $why"
  [ "$device" = cpu ] || finish 77
  status=77
else
  row GPU "$(nvidia-smi --query-gpu=name,driver_version --format=csv,noheader 2>&1 | head -1)"
  # These check results and not times, so they share the GPU.
  gtest "op table" '*OpTable*-*OnReplicas*' &
  gtest mirrored '*Mirrored*:*OnReplicas*/0-*Sine*:RandomPrograms.*' &
  gtest scenarios '*/Scenario.*-*Video*' &
  gtest "video scenarios" '*Video*' &
  gtest "random programs" 'RandomPrograms.*' &
  gtest others '-*OpTable*:*/Scenario.*:*Mirrored*:RandomPrograms.*:*Faults.*:Misuse.Any*' &
  wait
  sanitize memcheck 'OpTable/*/f16:Gpu.Large*:Gpu.Rows*:Gpu.AKernelsFault*' &
  sanitize racecheck 'Gpu.Large*' &
  sanitize initcheck 'Gpu.Large*' &
  wait
  status=0
fi
check train_inception 40 'test accuracy' "$here/bin/train_inception" --device "$device" \
  --data "$here/data" --epochs 3
check train_rnn 40 'bits per' "$here/bin/train_rnn" --device "$device" --data "$here/data/text" \
  --steps 50
[ "$device" = cpu ] || compare inception_v4_bf16 inception_v4_bf16
compare lstm lstm_cell
compare lstm lstm
compare inception_small inception_small
finish "$status"
