"""Runs one training job, in Widegrad or in PyTorch, and measures its speed and memory."""

import dataclasses
import json
import os
import random
import shutil
import signal
import statistics
import string
import subprocess
import sys
import tempfile
import time
from pathlib import Path


@dataclasses.dataclass(frozen=True)
class Job:
    """A preset with its sizes, and how long to train it."""

    preset: str
    vocab: int
    context: int
    layers: int
    width: int
    heads: int
    batch: int
    length: int
    untimed: int
    timed: int
    micro_batch: int = 0  # PyTorch's, if it cannot take the whole batch. Widegrad then chooses its own.
    kv_heads: int = 0  # Set for the Llama family, with the two below.
    mlp_width: int = 0
    qkv_bias: int = 0
    untied: int = 0
    muon: int = 0
    offload_by: int = 0  # Widegrad's micro-batch with --offload. PyTorch then keeps all its state on the card, in bf16.

    def __str__(self):
        ways = (", Muon" if self.muon else "") + (", offloaded" if self.offload_by else "")
        return f"{self.preset}, {self.batch} x {self.length} tokens{ways}"


@dataclasses.dataclass
class Result:
    tokens_per_s: float
    peak_bytes: int  # The largest process's resident set, or on a GPU the device's memory in use.
    resident_by_step: dict = dataclasses.field(default_factory=dict)


class RunFailed(Exception):
    pass


def gpu_bytes_in_use():
    query = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
    return sum(map(int, subprocess.run(query, capture_output=True, text=True, check=True).stdout.split())) << 20


class Runner:
    def __init__(self, binary, device, threads, folder):
        self.binary, self.device, self.threads, self.folder = binary, device, threads, Path(folder)
        self.torch_version, self.log = None, ""

    def widegrad(self, job, precision, ranks=1, flags=(), model=None, threads=None, binary=None):
        run = self.folder / "run"
        metrics = run / "metrics.jsonl"
        resident = {}

        count = job.untimed + job.timed
        # A GPU run or a wide model's is ended before its last step, whose checkpoint can take longer than the steps.
        spare = 1000 if self.device == "cuda" or job.width >= 1024 else 0

        def sample(pid):
            if metrics.exists():
                pages = int(Path(f"/proc/{pid}/statm").read_text().split()[1])
                resident[metrics.read_bytes().count(b"\n")] = pages * os.sysconf("SC_PAGE_SIZE")
            return spare > 0 and max(resident, default=0) >= count

        settings = {
            "data": self._text("train.txt", 4 * job.batch * job.length + 1),
            "val": self._text("val.txt", job.length + 1),
            "out": run,
            "model": job.preset,
            "vocab-size": job.vocab,
            "precision": precision,
            "device": self.device,
            "ranks": ranks,
            "threads": threads or self.threads // ranks,
            "batch": job.batch,
            "micro-batch": job.batch // ranks,
            "seq-len": job.length,
            "steps": count + spare,
            "warmup": count // 20,
            "lr": 1e-4,
            "save-every": 0,
            "val-every": 0,
        }
        if job.offload_by:
            settings["micro-batch"] = job.offload_by
        elif job.micro_batch:
            del settings["micro-batch"]
        if model:
            settings |= {"model": model, "tokenizer": "bytes"}
            del settings["vocab-size"]
        tuned = "--autotune" in flags
        program = [*(["env", "WIDEGRAD_LOG=debug"] if tuned else []), binary or self.binary, "train", *flags]
        _, peak = self._run(program, settings, sample)
        for line in self.log.splitlines():
            if "whether to fuse" in line or "failed its check" in line:
                print(f"  {line}")  # the times are those of the kernels apart, and then of the fused one
        steps = [json.loads(line) for line in metrics.read_text().splitlines()[:count]]
        shutil.rmtree(run)
        return Result(statistics.harmonic_mean(step["tokens_per_s"] for step in steps[job.untimed :]), peak, resident)

    def pytorch(self, job, mode):
        settings = {name.replace("_", "-"): value for name, value in dataclasses.asdict(job).items()}
        settings |= {"device": self.device, "threads": self.threads, "mode": mode}
        del settings["preset"]
        return self._script("torch_gpt.py", settings)

    def transformers(self, job, model, rank, mode):
        settings = {name: getattr(job, name) for name in ("batch", "length", "untimed", "timed")}
        settings |= {"model": model, "rank": rank, "device": self.device, "threads": self.threads, "mode": mode}
        return self._script("torch_transformers.py", settings)

    def config_folder(self, job, **more):
        """A model's folder with only a config, of that shape. It is a Qwen3 unless `more` says otherwise."""
        config = {
            "model_type": "qwen3",
            "vocab_size": job.vocab,
            "num_hidden_layers": job.layers,
            "hidden_size": job.width,
            "num_attention_heads": job.heads,
            "num_key_value_heads": job.kv_heads,
            "intermediate_size": job.mlp_width,
        }
        (self.folder / "config.json").write_text(json.dumps(config | more))
        return self.folder

    def download(self, name):
        """A model's folder in the hub's cache. A child fetches it, which keeps this process small."""
        code = "import sys, huggingface_hub as hub; print(hub.snapshot_download(sys.argv[1], allow_patterns=sys.argv[2:]))"
        return self._run([sys.executable, "-c", code, name, "config.json", "model.safetensors"], {})[0].strip()

    def _script(self, name, settings):
        output, peak = self._run([sys.executable, Path(__file__).with_name(name)], settings)
        report = json.loads(output.splitlines()[-1])
        self.torch_version = report["version"]
        return Result(report["tokens_per_s"], peak)

    def _text(self, name, size):
        path = self.folder / name
        path.write_text("".join(random.Random(name).choices(string.ascii_lowercase, k=size)))
        return path

    def _run(self, program, settings, sample=lambda pid: None):
        """Returns the program's output and its peak memory. Calls sample() now and then while it runs, and ends
        the program once that returns True."""
        command = [str(word) for word in program]
        for flag, value in settings.items():
            command += [f"--{flag}", str(value)]
        gpu, ended = self.device == "cuda", False
        gpu_idle = gpu_peak = gpu_bytes_in_use() if gpu else 0
        with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
            process = subprocess.Popen(command, stdout=output, stderr=errors)
            try:
                while (finished := os.wait4(process.pid, os.WNOHANG))[0] == 0:
                    if ended := ended or sample(process.pid):
                        os.kill(process.pid, signal.SIGKILL)
                    gpu_peak = max(gpu_peak, gpu_bytes_in_use()) if gpu else 0
                    time.sleep(0.25)
            except BaseException:
                process.kill()
                process.wait()
                raise
            process.returncode = os.waitstatus_to_exitcode(finished[1])
            output.seek(0)
            errors.seek(0)
            self.log = errors.read()
            if process.returncode != 0 and not ended:
                raise RunFailed(f"{' '.join(command)}\nexited with {process.returncode}:\n{self.log[-2000:]}")
            return output.read(), gpu_peak - gpu_idle if gpu else finished[2].ru_maxrss << 10
