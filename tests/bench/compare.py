"""Measures Widegrad's training speed and memory beside PyTorch's, on the same model, batch and threads.

The contenders take turns, so that a machine whose speed drifts treats them alike. A ratio is the median over the
repeats of that repeat's ratio. Steps include the forward and backward passes, clipping and AdamW.

cases:
  small, gpt2   speed and peak memory beside PyTorch eager and torch.compile, in fp32 and with autocast
  llama         the same for SmolLM2-135M's shape
  muon          the same with Muon: small on the CPU, and gpt2-512 on a GPU
  gpt2-512      the same on a GPU, with 512 sequences of 1,024 tokens per step; also qwen-0.5b and qwen-1.5b
  qwen-7b       the same with --offload and 256 sequences, beside PyTorch with all its state on the card in bf16
  lora          the same for LoRA on SmolLM2-135M-Instruct, which it downloads, beside PEFT
  lora-8b       the same for Qwen3-8B's shape, on a GPU
  qwen3.5       all weights of Qwen3.5-0.8B's shape, beside transformers
  busy          every core beside one thread on the CPU, while another process keeps a core busy
  ranks         two CPU ranks with half the threads each, beside one rank with all of them
  length        activation memory on the CPU at ten times the sequence length
  flat          resident memory over 1,000 steps on the CPU
"""

import argparse
import functools
import os
import shutil
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from statistics import median

from runs import Job, RunFailed, Runner

SMALL = Job("small", vocab=256, context=256, layers=4, width=256, heads=4, batch=8, length=256, untimed=3, timed=20)
GPT2 = Job("gpt2", vocab=50257, context=1024, layers=12, width=768, heads=12, batch=4, length=256, untimed=2, timed=3)
LORA = replace(GPT2, preset="HuggingFaceTB/SmolLM2-135M-Instruct", batch=2, length=512)
LLAMA = Job("smollm2-135m-shape", 49152, 8192, 30, 576, 9, 2, 512, untimed=2, timed=3, kv_heads=3, mlp_width=1536)
QWEN = Job("qwen2.5-0.5b-shape", 151936, 32768, 24, 896, 14, 512, 1024, untimed=1, timed=1, kv_heads=2, qkv_bias=1)
QWEN3 = Job("qwen3-8b-shape", 151936, 32768, 36, 4096, 32, 2, 2048, untimed=3, timed=10, kv_heads=8, mlp_width=12288)
GPT2_512 = replace(GPT2, batch=512, length=1024, untimed=2, timed=4, micro_batch=64)
QWEN_7B = Job("qwen2.5-7b-shape", 152064, 32768, 28, 3584, 28, 256, 1024, untimed=1, timed=1, kv_heads=4, qkv_bias=1)
QWEN35 = Job("qwen3.5-0.8b-shape", 248320, 262144, 24, 1024, 8, 1, 512, untimed=1, timed=2, kv_heads=2, mlp_width=3584)
QWEN35_KEYS = {"model_type": "qwen3_5_text", "linear_num_value_heads": 16, "tie_word_embeddings": True}
LORA_RANK = 16
JOBS = {
    "cpu": {
        "small": SMALL,
        "gpt2": GPT2,
        "llama": LLAMA,
        "muon": replace(SMALL, muon=1),
        "lora": LORA,
        "qwen3.5": QWEN35,
    },
    "cuda": {
        "small": replace(SMALL, batch=64, untimed=10, timed=200),
        "gpt2": replace(GPT2, batch=32, length=1024, untimed=10, timed=40),
        "llama": replace(LLAMA, batch=32, length=1024, untimed=10, timed=40),
        "lora": replace(LORA, batch=16, length=1024, untimed=10, timed=40),
        "gpt2-512": GPT2_512,
        "muon": replace(GPT2_512, muon=1),
        "qwen-0.5b": replace(QWEN, mlp_width=4864, micro_batch=16),
        "qwen-1.5b": replace(
            QWEN, preset="qwen2.5-1.5b-shape", layers=28, width=1536, heads=12, mlp_width=8960, micro_batch=8
        ),
        "qwen-7b": replace(QWEN_7B, mlp_width=18944, micro_batch=2, untied=1, offload_by=4),
        "lora-8b": QWEN3,
        "qwen3.5": replace(QWEN35, batch=4, length=2048, untimed=3, timed=10),
    },
}
FP8_CASES = ("qwen-1.5b", "qwen-7b")
AUTOTUNED_CASES = ("gpt2", "llama", "gpt2-512", "qwen-0.5b", "qwen-1.5b")
AVX2_ONLY = {
    "WIDEGRAD_NO_AVX512": "1",
    "ATEN_CPU_CAPABILITY": "avx2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "OPENBLAS_CORETYPE": "Haswell",
}
MODES = ("eager", "compile", "autocast", "compile-autocast")
PEFT_MODES = ("fp32", "bf16", "autocast", "compile", "compile-bf16")
MIB = 1 << 20


def take_turns(contenders, repeats):
    """Maps each contender's name to its results. One that fails is reported and dropped."""
    results = {name: [] for name in contenders}
    for repeat in range(repeats):
        for name in list(results):
            try:
                results[name].append(contenders[name]())
                note = f"{results[name][-1].tokens_per_s:,.0f} tokens/s"
            except RunFailed as error:
                del results[name]
                note = f"failed: {error}"
            print(f"  {repeat + 1}/{repeats} {name}: {note}", file=sys.stderr)
    return results


def print_table(contenders, results, baselines):
    """Speed is relative to the fastest of `baselines` in each repeat, and memory to the leanest."""
    rivals = [results[name] for name in baselines if name in results]
    fastest = [max(result.tokens_per_s for result in turn) for turn in zip(*rivals)]
    leanest = [min(result.peak_bytes for result in turn) for turn in zip(*rivals)]
    print(f"{'':26}{'tokens/s':>10}{'range':>20}{'ratio':>7}{'peak MiB':>10}{'ratio':>7}")
    for name in contenders:
        if name not in results:
            print(f"{name:26}{'failed':>10}")
            continue
        speeds = [result.tokens_per_s for result in results[name]]
        peaks = [result.peak_bytes for result in results[name]]
        speed_ratio, peak_ratio = (
            f"{median(ours / best for ours, best in zip(values, bests)):.2f}" if rivals and all(bests) else "-"
            for values, bests in ((speeds, fastest), (peaks, leanest))
        )
        spread = f"{min(speeds):,.0f}-{max(speeds):,.0f}"
        memory = f"{median(peaks) / MIB:10,.0f}{peak_ratio:>7}"
        print(f"{name:26}{median(speeds):10,.0f}{spread:>20}{speed_ratio:>7}{memory}")


def race(title, contenders, baselines, repeats):
    results = take_turns(contenders, repeats)
    print(f"\n{title}")
    print_table(contenders, results, baselines)
    if len(results) < len(contenders):
        raise RunFailed(f"{title}: a contender failed; its error is above")


def resized(job, args):
    return replace(job, timed=args.steps or job.timed, batch=args.batch or job.batch)


def precisions(args, case=None):
    second = ["fp32"] if args.device == "cpu" else ["fp8"] if case in FP8_CASES else []
    return args.precisions or ["bf16-master", *second]


def beside_pytorch(name, runner, args):
    job = resized(JOBS[args.device][name], args)
    flags = ["--cuda-graph"] if args.cuda_graph else []
    flags += (["--optimizer", "muon"] if job.muon else []) + (["--offload"] if job.offload_by else [])
    ours = {f"Widegrad {p}": functools.partial(runner.widegrad, job, p, flags=flags) for p in precisions(args, name)}
    if args.autotune and name in AUTOTUNED_CASES:
        ours["Widegrad --autotune"] = functools.partial(runner.widegrad, job, "bf16-master", flags=[*flags, "--autotune"])
    if args.against:
        for p in precisions(args, name):
            ours[f"--against {p}"] = functools.partial(runner.widegrad, job, p, flags=flags, binary=args.against)
    theirs = {f"PyTorch {mode}": functools.partial(runner.pytorch, job, mode) for mode in args.modes}
    baseline = "PyTorch's best" if theirs else "the first"
    race(f"{job}; ratios to {baseline}", ours | theirs, theirs or list(ours)[:1], args.repeats)


def beside_peft(name, runner, args):
    job = resized(JOBS[args.device][name], args)
    weights = runner.download(job.preset) if name == "lora" else None
    model = weights or runner.config_folder(job)
    flags = ["--lora-rank", LORA_RANK] + (["--cuda-graph"] if args.cuda_graph else [])
    ours = {
        f"Widegrad {p}": functools.partial(runner.widegrad, job, p, flags=flags, model=weights)
        for p in precisions(args)
    }
    if args.against:
        for p in precisions(args):
            ours[f"--against {p}"] = functools.partial(ours[f"Widegrad {p}"], binary=args.against)
    peft = functools.partial(runner.transformers, job, model, LORA_RANK)
    theirs = {f"PEFT {mode}": functools.partial(peft, mode) for mode in args.peft_modes}
    baseline = "PEFT's best" if theirs else "the first"
    race(f"{job}, LoRA of rank {LORA_RANK}; ratios to {baseline}", ours | theirs, theirs or list(ours)[:1], args.repeats)


def beside_transformers(runner, args):
    job = resized(JOBS[args.device]["qwen3.5"], args)
    whole = functools.partial(runner.transformers, job, runner.config_folder(job, **QWEN35_KEYS), 0)
    ours = {f"Widegrad {p}": functools.partial(runner.widegrad, job, p) for p in precisions(args)}
    theirs = {f"HF {mode}": functools.partial(whole, mode) for mode in args.peft_modes}
    race(f"{job}; ratios to transformers' best", ours | theirs, theirs, args.repeats)


def two_ranks(runner, args):
    job, threads = resized(SMALL, args), args.threads
    contenders = {
        f"{ranks} x {threads // ranks} threads": functools.partial(runner.widegrad, job, precisions(args)[0], ranks)
        for ranks in (1, 2)
    }
    title = f"{job}, {precisions(args)[0]}; ranks x threads; ratios to one rank"
    race(title, contenders, list(contenders)[:1], args.repeats)


def beside_a_busy_process(runner, args):
    job, precision = resized(replace(SMALL, untimed=2, timed=5), args), precisions(args)[0]
    contenders = {
        f"--threads {threads}": functools.partial(runner.widegrad, job, precision, threads=threads)
        for threads in (1, args.threads)
    }
    busy = subprocess.Popen([sys.executable, "-c", f"import os\nwhile os.getppid() == {os.getpid()}: sum(range(9999))"])
    try:
        title = f"{job}, {precision}, beside a busy process; ratios to one thread"
        race(title, contenders, list(contenders)[:1], args.repeats)
    finally:
        busy.kill()
        busy.wait()


def longer_sequences(runner, args):
    def peak(batch, length):
        job = replace(SMALL, batch=batch, length=length, untimed=1, timed=1)
        return runner.widegrad(job, precisions(args)[0]).peak_bytes / MIB

    fixed = peak(1, 8)
    short, long = (peak(SMALL.batch, length) - fixed for length in (256, 2560))
    print(f"\nsmall, batch {SMALL.batch}, {precisions(args)[0]}; peak memory above an 8-token batch's {fixed:,.0f} MiB")
    print(f"256 tokens: {short:,.0f} MiB; 2,560 tokens: {long:,.0f} MiB; {long / short:.1f} times as much")


def flat_memory(runner, args):
    job = resized(replace(SMALL, untimed=0, timed=1000), args)
    resident = runner.widegrad(job, precisions(args)[0]).resident_by_step
    # The last step is followed by validation and a checkpoint.
    settled = [size / MIB for step, size in resident.items() if job.timed // 20 < step < job.timed - 1]
    if not settled:
        raise RunFailed(f"flat: {job.timed} steps end too soon to measure; raise --steps")
    print(f"\n{job}, {precisions(args)[0]}; resident memory from step {job.timed // 20} to {job.timed}")
    print(f"first: {settled[0]:,.1f} MiB; last: {settled[-1]:,.1f} MiB; most: {max(settled):,.1f} MiB")


CASES = {
    **{name: functools.partial(beside_peft if "lora" in name else beside_pytorch, name) for name in JOBS["cuda"]},
    "qwen3.5": beside_transformers,
    "ranks": two_ranks,
    "busy": beside_a_busy_process,
    "length": longer_sequences,
    "flat": flat_memory,
}


def positive(text):
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"needs at least 1, got {text}")
    return int(text)


def parse_arguments():
    build = Path(os.environ.get("WIDEGRAD_BUILD", Path(__file__).resolve().parents[2] / "build"))
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", help="default: small and gpt2")
    parser.add_argument("--binary", type=Path, default=build / "bin" / "widegrad")
    parser.add_argument("--device", choices=("cpu", "cuda"), help="default: cuda if PyTorch can use a GPU")
    parser.add_argument("--threads", type=positive, default=len(os.sched_getaffinity(0)), help="default: every core")
    parser.add_argument("--repeats", type=positive, default=3)
    parser.add_argument("--steps", type=positive, help="timed steps per run, in place of the case's own")
    parser.add_argument("--batch", type=positive, help="sequences per step, in place of the case's own")
    parser.add_argument("--precisions", nargs="+", metavar="NAME", help="default: bf16-master, with fp32 or fp8")
    parser.add_argument("--modes", nargs="*", choices=MODES, help="PyTorch's; default: all that suit")
    parser.add_argument("--peft-modes", nargs="*", choices=PEFT_MODES, help="transformers' too; default: all that suit")
    parser.add_argument("--cuda-graph", action="store_true", help="let Widegrad capture its step")
    parser.add_argument("--autotune", action="store_true", help="also run Widegrad with its fused candidates, on a GPU")
    parser.add_argument("--against", type=Path, metavar="BINARY", help="another build of Widegrad, to take turns with")
    parser.add_argument("--avx2", action="store_true", help="hold both sides to AVX2 on a wider processor")
    args = parser.parse_args()

    args.cases = args.cases or ["small", "gpt2"]
    for case in args.cases:
        if case not in CASES:
            parser.error(f"no case {case!r}; choose from {', '.join(CASES)}")
    if not os.access(args.binary, os.X_OK):
        parser.error(f"no program at {args.binary}; run ./dev build, or pass --binary")
    cpu_only = [case for case in args.cases if case not in JOBS["cuda"]]
    if args.device is None:
        args.device = "cuda" if not cpu_only and shutil.which("nvidia-smi") and pytorch_has_gpu() else "cpu"
    if args.device == "cuda" and (cpu_only or not shutil.which("nvidia-smi")):
        parser.error("--device cuda needs nvidia-smi, and does not run the cases ranks, busy, length and flat")
    gpu_only = [case for case in args.cases if case in JOBS["cuda"] and case not in JOBS["cpu"]]
    if args.device == "cpu" and gpu_only:
        parser.error(f"the case {gpu_only[0]} needs a GPU")
    if "ranks" in args.cases and (args.threads % 2 or (args.batch or 0) % 2):
        parser.error("the case ranks needs even --threads and --batch")
    # Without instructions for bf16, PyTorch takes minutes for a step in it.
    has_bf16 = args.device == "cuda" or (not args.avx2 and "bf16" in Path("/proc/cpuinfo").read_text())
    if args.modes is None:
        args.modes = MODES if has_bf16 and args.device == "cpu" else MODES[:2]  # a GPU always has autocast
    if args.peft_modes is None:
        args.peft_modes = PEFT_MODES if has_bf16 else ("fp32", "compile")
    if args.avx2:
        os.environ.update(AVX2_ONLY)
    return args


def pytorch_has_gpu():
    # In a child, since the processes measured later would inherit this one's peak memory.
    return subprocess.run([sys.executable, "-c", "import torch; exit(not torch.cuda.is_available())"]).returncode == 0


def main():
    args = parse_arguments()
    status = 0
    with tempfile.TemporaryDirectory(prefix="widegrad-bench-") as folder:
        runner = Runner(args.binary, args.device, args.threads, folder)
        for case in args.cases:
            try:
                CASES[case](runner, args)
            except RunFailed as error:
                print(f"error: {error}", file=sys.stderr)
                status = 1
            sys.stdout.flush()
    arithmetic = "bf16 autocast" if args.device == "cuda" else "fp32"
    peer = f", PyTorch {runner.torch_version}, in {arithmetic} unless its mode says otherwise" if runner.torch_version else ""
    print(f"\n{args.device}, {args.threads} threads{' on AVX2' if args.avx2 else ''}{peer}")
    return status


if __name__ == "__main__":
    sys.exit(main())
