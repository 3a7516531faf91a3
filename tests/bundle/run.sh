#!/usr/bin/env bash
# Widegrad's offline bundle.
#
#   run.sh [REPORT]           Checks this machine's GPU, within eight minutes, and writes one report
#                             (default: widegrad-report.txt). Exits 0 only if there is a GPU and nothing failed.
#   run.sh ranks [REPORT]     Only the part of that which compares two and three ranks with one.
#   run.sh bench [ARGS...]    Measures GPT-2, Qwen2.5, the fused candidates, fp8, offload, LoRA and Muon beside
#                             torch.compile, within ten minutes.
#                             With ARGS it runs bench/compare.py on those instead, for as long as it takes.
#   run.sh widegrad ARGS...   Runs the widegrad command.
#
# NVIDIA's libraries come from LD_LIBRARY_PATH, CUDA_HOME, the nvidia-* wheels of $PYTHON (default: python3), or
# the usual places. The bundle's own are unpacked once, under $XDG_CACHE_HOME (default: ~/.cache).
set -uo pipefail
shopt -s nullglob

here=$(cd "$(dirname "$0")" && pwd)
python=${PYTHON:-python3}
readonly budget_seconds=465 # of 480, which leaves time to end a step that overruns

refuse() {
  echo "run.sh: $*" >&2
  exit 2
}

unpack_libraries() {
  local cache=${XDG_CACHE_HOME:-${HOME:-$PWD}/.cache}/widegrad partial
  libraries=$cache/bundle-$(cksum <"$here/lib.tar.gz" | cut -d' ' -f1)
  [[ -d $libraries ]] && return
  mkdir -p "$cache" && partial=$(mktemp -d "$cache/partial-XXXXXX") &&
    tar -xzf "$here/lib.tar.gz" --no-same-owner -C "$partial" ||
    refuse "cannot unpack the libraries into $cache; set XDG_CACHE_HOME to a writable folder"
  # Of several ranks that get here at once, the first to rename wins.
  mv -T "$partial/lib" "$libraries" 2>/dev/null
  rm -rf "$partial"
}

nvidia_folders() {
  local site
  tr : '\n' <<<"${LD_LIBRARY_PATH:-}"
  [[ -z ${CUDA_HOME:-} ]] || echo "$CUDA_HOME/lib64"
  "$python" -c 'import sys; print("\n".join(sys.path))' 2>/dev/null | while read -r site; do
    [[ -z $site ]] || printf '%s\n' "$site"/nvidia/*/lib
  done
  [[ -z ${CONDA_PREFIX:-} ]] || echo "$CONDA_PREFIX/lib"
  printf '%s\n' /usr/local/cuda*/lib64 /opt/cuda/lib64 /usr/lib/*-linux-gnu /usr/lib64 /usr/local/lib
}

# Sets `loader`, the words that go before any of the bundle's programs, and `found`.
find_libraries() {
  local path=$libraries folders name folder missing=()
  mapfile -t folders < <(nvidia_folders)
  found=()
  while read -r name; do
    for folder in "${folders[@]}"; do
      [[ -n $folder && -e $folder/$name ]] || continue
      found+=("$folder/$name")
      [[ :$path: == *":$folder:"* ]] || path+=:$folder
      continue 2
    done
    missing+=("$name")
  done <"$here/nvidia-libraries.txt"
  ((${#missing[@]} == 0)) || refuse "cannot find ${missing[*]}." \
    "Set CUDA_HOME to a toolkit, PYTHON to an interpreter that has NVIDIA's wheels, or LD_LIBRARY_PATH."

  path+=${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
  loader=(env "LD_LIBRARY_PATH=$path")
  "${loader[@]}" "$here/bin/widegrad" --version &>/dev/null && return
  # The host's C library is older than the build's.
  loader=("$libraries"/glibc/ld-linux* --library-path "$libraries/glibc:$path")
  "${loader[@]}" "$here/bin/widegrad" --version >/dev/null || refuse "widegrad does not start on this machine"
}

conclude() { printf '%-34s%s\n' "$1" "$2" | tee -a "$work/summary"; }

# step NAME SECONDS COMMAND... keeps the command's output for the report, and goes on whatever happens.
step() {
  local name=$1 limit=$2 start=$SECONDS status
  shift 2
  ((limit < budget_seconds - SECONDS)) || limit=$((budget_seconds - SECONDS))
  printf '\n==== %s\n' "$name" >>"$work/details"
  if ((limit > 0)); then
    # In the background, so that Ctrl-C reaches the trap at once.
    timeout --kill-after 5 "$limit" "$@" >>"$work/details" 2>&1 </dev/null &
    running=$!
    wait "$running"
    status=$? running=
  else
    status=124
  fi
  case $status in
    0) conclude "$name" "ok, $((SECONDS - start)) s" ;;
    124 | 137) conclude "$name" "FAILED: out of time or killed, after $((SECONDS - start)) s" ;;
    *) conclude "$name" "FAILED: status $status" ;;
  esac
}

# train_tiny NAME FLAGS... takes 20 steps into $work/NAME.
train_tiny() {
  step "train $1" 60 "${loader[@]}" "$here/bin/widegrad" train --data "$here/text.txt" --out "$work/$1" \
    --model tiny --steps 20 --seq-len 128 --batch 8 --seed 1 --val-tokens 1024 "${@:2}"
}

# compare_losses NAME REFERENCE TOLERANCE
compare_losses() {
  step "losses agree, $1" 5 awk -v tolerance="$3" -v steps=20 '
    match($0, /"loss": *[0-9][-+.0-9e]*/) {
      loss = substr($0, RSTART + 7, RLENGTH - 7) + 0
      if (NR == FNR) { got[FNR] = loss; next }
      difference = (got[FNR] - loss) / loss
      if (difference < 0) difference = -difference
      if (difference > worst) worst = difference
      compared++
    }
    END {
      printf "largest relative difference %.2g over %d steps; the limit is %g\n", worst, compared, tolerance
      exit !(compared == steps && worst <= tolerance)
    }' "$work/$1/metrics.jsonl" "$work/$2/metrics.jsonl"
}

# compare_training PRECISION TOLERANCE: each step's loss on the device against the CPU's.
compare_training() {
  train_tiny "$1" --precision "$1" --device "$device"
  train_tiny "$1-on-cpu" --precision "$1" --device cpu
  compare_losses "$1" "$1-on-cpu" "$2"
}

# Two and three ranks against one, at every stage, with and without a graph. They share GPUs if there are too few.
compare_ranks() {
  local ranks zero more name
  for ranks in 2 3; do
    for zero in 1 2 3; do
      more=()
      (((ranks + zero) % 2 == 0)) || more=(--cuda-graph)
      ((ranks == 2)) || more+=(--offload)
      name=ranks$ranks-zero$zero
      train_tiny "$name" --precision fp32 --device "$device" --ranks "$ranks" --zero "$zero" --share-gpu \
        ${more[@]+"${more[@]}"}
      compare_losses "$name" fp32 1e-4
    done
  done
}

write_wrapper() {
  printf '#!/usr/bin/env bash\nexec %s "$@"\n' "$(printf '%q ' "${loader[@]}" "$here/bin/widegrad")" >"$work/widegrad"
  chmod +x "$work/widegrad"
}

# benchmark SECONDS PYTORCH_MODE FLAGS...
benchmark() {
  local name="benchmark, $2" modes=("$2")
  if [[ $device != cuda ]] || ! command -v "$python" >/dev/null; then
    conclude "$name" "skipped: needs a GPU and Python"
    return
  fi
  "$python" -c 'import importlib.util as u; exit(not u.find_spec("torch"))' || name="$name, no PyTorch" modes=()
  write_wrapper
  step "$name" "$1" "$python" -B "$here/bench/compare.py" gpt2 --device cuda --binary "$work/widegrad" \
    --repeats 1 "${@:3}" --modes ${modes[@]+"${modes[@]}"}
}

find_device() {
  device=cuda
  if "${loader[@]}" "$here/bin/widegrad" doctor --device cuda --only collectives --ranks 1 &>"$work/gpu"; then
    conclude "GPU" "ok"
  else
    conclude "GPU" "FAILED, so what follows ran on the CPU: $(tail -n 1 "$work/gpu")"
    device=cpu
  fi
}

check_ranks() {
  step collectives 90 "${loader[@]}" "$here/bin/widegrad" doctor --device "$device" --only collectives
  train_tiny fp32 --precision fp32 --device "$device"
  compare_ranks
}

check_machine() {
  local program sanitizer
  step doctor 90 "${loader[@]}" "$here/bin/widegrad" doctor --device $device
  compare_training fp32 1e-3
  compare_training bf16-master 2e-2
  compare_ranks
  step "op table" 60 "${loader[@]}" "$libraries/tests/kernels_test" --gtest_brief=1 "--gtest_filter=*$device*"

  benchmark 120 eager

  sanitizer=$(PATH=$PATH:${CUDA_HOME:-/usr/local/cuda}/bin command -v compute-sanitizer)
  if [[ $device == cuda && -n $sanitizer ]]; then
    # Without the allocator's cache, each tensor is an allocation whose bounds the sanitizer knows.
    step compute-sanitizer 90 env WIDEGRAD_NO_CACHE=1 "$sanitizer" --error-exitcode 1 --target-processes all \
      "${loader[@]}" "$here/bin/widegrad" train --device cuda --data "$here/text.txt" --out "$work/sanitized" \
      --model tiny --steps 2 --seq-len 128 --batch 2
  else
    conclude compute-sanitizer "skipped: needs a GPU and the toolkit's compute-sanitizer"
  fi

  for program in "$libraries"/tests/*_test; do
    [[ $program == */kernels_test ]] && continue
    # Losing a rank on purpose means sitting out timeouts.
    step "${program##*/}" 60 "${loader[@]}" "$program" --gtest_brief=1 "--gtest_filter=*$device*:-LostRank*"
  done
  # Last, because compiling may take all the time that is left.
  benchmark $budget_seconds compile --cuda-graph
}

write_report() {
  {
    echo "Widegrad on $(uname -n), $(date -u '+%F %R') UTC, in $SECONDS s"
    printf '\n==== summary\n'
    cat "$work/summary"
    printf '\n==== machine\n'
    uname -srm
    printf '%s\n' ${found[@]+"${found[@]}"}
    timeout 5 nvidia-smi 2>&1
    cat "$work/details"
  } >"$report"
  rm -rf "$work"
  echo "The report is $report"
}

if [[ ${1:-} == -* ]]; then
  sed -n '2,/^[^#]/s/^# \?//p' "$0"
  [[ $1 == -h || $1 == --help ]] && exit 0 || exit 2
fi
unpack_libraries
find_libraries
[[ ${1:-} != widegrad ]] || exec "${loader[@]}" "$here/bin/widegrad" "${@:2}"

if [[ ${1:-} == bench ]]; then
  work=$(mktemp -d) || refuse "cannot make a temporary folder; set TMPDIR"
  trap 'rm -rf "$work"' EXIT
  write_wrapper
  compare=("$python" -B "$here/bench/compare.py" --device cuda --binary "$work/widegrad")
  if (($# > 1)); then
    "${compare[@]}" "${@:2}"
    exit
  fi
  # Each table is printed as its case ends. The first three time every candidate of --autotune.
  timeout --foreground --signal INT --kill-after 10 590 "${compare[@]}" gpt2-512 qwen-0.5b qwen-1.5b lora-8b \
    qwen-7b muon --repeats 1 --autotune --modes compile --peft-modes compile
  status=$?
  ((status != 124 && status != 137)) || echo "run.sh: out of time; name the cases that are left, as in run.sh bench qwen-7b" >&2
  exit "$status"
fi

checks=check_machine
if [[ ${1:-} == ranks ]]; then
  checks=check_ranks
  shift
fi
report=${1:-widegrad-report.txt}
if [[ -s $report && $(head -c 12 "$report") != "Widegrad on " ]]; then
  refuse "$report exists and is not a report; name another file"
fi
touch "$report" || refuse "cannot write $report; name another file"
work=$(mktemp -d) || refuse "cannot make a temporary folder; set TMPDIR"
touch "$work/details"
# The checks' CPU work is small, and a host's cores are often shared.
export OMP_NUM_THREADS=${OMP_NUM_THREADS:-4}
running=
trap write_report EXIT
trap '[[ -z $running ]] || kill "$running"; wait; conclude "the rest" "FAILED: interrupted"; exit 1' INT TERM
find_device
"$checks"
! grep -q FAILED "$work/summary"
