"""Kills and signals training runs at random moments, and holds each to the same run left alone.

A run is started again until it finishes. Its metrics and its last checkpoint then have to be those of the unbroken
run, bit for bit, and no process or temporary file may be left. The runs differ in stage, ranks, recipe, optimizer
and LoRA. Some of the signals wait for a save in the background.
"""

import argparse
import collections
import json
import os
import random
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

STEPS = 24
RECIPES = ("fp32", "bf16-master", "bf16-split", "bf16-stochastic", "bf16-kahan", "fp16-master", "fp8")
SIGNALS = (signal.SIGKILL,) * 4 + (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGHUP)
MODEL = {"model_type": "llama", "vocab_size": 256, "max_position_embeddings": 8, "hidden_size": 16,
         "intermediate_size": 16, "num_hidden_layers": 3, "num_attention_heads": 2}


def require(condition, problem):
    if not condition:
        raise AssertionError(problem)


def processes_of(session):
    """Those that are alive, in a session that this script began."""
    found = []
    for name in filter(str.isdigit, os.listdir("/proc")):
        try:
            state, _, _, owner = Path("/proc", name, "stat").read_text().rpartition(")")[2].split()[:4]
        except OSError:
            continue
        if int(owner) == session and state != "Z":
            found.append(int(name))
    return found


def history(run):
    lines = (run / "metrics.jsonl").read_text().splitlines()
    return [{key: value for key, value in json.loads(line).items() if key != "tokens_per_s"} for line in lines]


def saved_step(run):
    return max((int(path.name[5:]) for path in run.glob("checkpoints/step-" + "[0-9]" * 8)), default=0)


def is_saving(run):
    """Whether a checkpoint before the last is being written. An older one that is being removed has that name too."""
    partial = [int(path.name[5:13]) for path in run.glob("checkpoints/step-*.partial")]
    return any(saved_step(run) < step < STEPS for step in partial)


def contents(run):
    """The names in a run, and the bytes of its last checkpoint's state."""
    last = run / "checkpoints" / f"step-{STEPS:08}"
    # A stop adds a checkpoint of its own, which changes which earlier ones are kept.
    names = {re.sub(r"step-\d+", "step", str(path.relative_to(run))) for path in run.rglob("*")}
    return names - {"metrics.old.jsonl"}, {path.name: path.read_bytes() for path in last.glob("*.safetensors")}


class Soak:
    def __init__(self, binary, device, folder, seed):
        self.binary, self.device, self.folder, self.dice = binary, device, folder, random.Random(seed)
        self.sent, self.sent_while_saving = collections.Counter(), 0
        for name in ("model", "tmp"):
            (folder / name).mkdir()
        (folder / "model" / "config.json").write_text(json.dumps(MODEL))
        (folder / "text.txt").write_text("".join(f"{i} squared is {i * i}.\n" for i in range(200)))
        self.finish("base", [])

    def start(self, out, flags):
        command = [self.binary, "train", "--data", "text.txt", "--model", "model", "--out", out, "--steps", STEPS,
                   "--batch", 5, "--dropout", 0.1, "--save-every", 2, "--val-every", 9, "--val-tokens", 64,
                   "--threads", 1, "--device", self.device, "--deterministic", "--share-gpu", *flags]
        with (self.folder / "log").open("w") as log:
            return subprocess.Popen([str(word) for word in command], cwd=self.folder, stdout=log, stderr=log,
                                    env=os.environ | {"TMPDIR": str(self.folder / "tmp")}, start_new_session=True)

    def wait(self, process):
        try:
            status = process.wait(120)
        finally:
            process.kill()
        deadline = time.monotonic() + 10
        while left := processes_of(process.pid):
            require(time.monotonic() < deadline, f"the processes {left} are left")
            time.sleep(0.01)
        require(not any((self.folder / "tmp").iterdir()), "a temporary file is left")
        require("damaged" not in (self.folder / "log").read_text(), "something was found damaged")
        return status

    def finish(self, out, flags):
        require(self.wait(self.start(out, flags)) == 0, "a run that was left alone failed")

    def choose_flags(self):
        pick = self.dice.choice
        flags = ["--ranks", pick((1, 2, 3, 4)), "--zero", pick((1, 2, 3)), "--precision", pick(RECIPES)]
        flags += pick(([], [], ["--optimizer", "muon"], ["--model", "base", "--lora-rank", 2]))
        return flags + pick(([], ["--recompute"], ["--offload"], ["--micro-batch", 1]))

    def interrupt(self, flags, seconds):
        """Starts the broken run once, and sends one of its processes a signal unless it ends first."""
        run = self.folder / "broken"
        before, left_over, process = saved_step(run), is_saving(run), self.start(run.name, flags)
        time.sleep(self.dice.uniform(0, seconds))
        left_over = left_over and saved_step(run) == before
        if self.dice.random() < 0.5:
            while process.poll() is None and (saved_step(run) == before if left_over else not is_saving(run)):
                time.sleep(0.0002)
            left_over = left_over and saved_step(run) == before
        sent = self.dice.choice(SIGNALS)
        try:
            target = self.dice.choice(processes_of(process.pid))
            saving = not left_over and is_saving(run) and saved_step(run)
            os.kill(target, sent)
            self.sent[sent.name] += 1
            # It counts only if the same save was going on both before and after the signal.
            self.sent_while_saving += saving is not False and is_saving(run) and saved_step(run) == saving
        except (IndexError, ProcessLookupError):
            sent = None
        status = self.wait(process)
        require(sent or status == 0, f"the run failed by itself, with status {status}")
        require(saved_step(run) >= before, f"the checkpoint of step {before} has gone")
        if status == 0:
            require(saved_step(run) == len(history(run)), "the run ended well, and its last step is not saved")

    def trial(self, flags):
        whole, broken = self.folder / "whole", self.folder / "broken"
        began = time.monotonic()
        self.finish(whole.name, flags)
        seconds = time.monotonic() - began
        for _ in range(20):
            if saved_step(broken) < STEPS:
                self.interrupt(flags, seconds * self.dice.choice((0.4, 0.6, 1)))
        self.finish(broken.name, flags)
        require(history(broken) == history(whole), "the metrics differ")
        (names, state), (expected_names, expected_state) = contents(broken), contents(whole)
        require(names == expected_names, f"the files differ in {sorted(names ^ expected_names)}")
        require(state and state == expected_state, "the last checkpoints differ")
        for run in (whole, broken):
            shutil.rmtree(run)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--binary", type=Path, default=Path(__file__).parents[2] / "build" / "bin" / "widegrad")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--signals", type=int, default=1000, help="how many to send; default: 1000")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    folder = Path(tempfile.mkdtemp(prefix="widegrad-soak-"))
    soak, runs = Soak(args.binary.resolve(), args.device, folder, args.seed), 0
    while soak.sent.total() < args.signals:
        flags = soak.choose_flags()
        try:
            soak.trial(flags)
        except (AssertionError, subprocess.TimeoutExpired) as error:
            print((folder / "log").read_text(), file=sys.stderr)
            sys.exit(f"with {' '.join(map(str, flags))}: {error}. The runs are in {folder}")
        runs += 1
        if runs % 20 == 0:
            print(f"{soak.sent.total()} signals so far", file=sys.stderr)
    shutil.rmtree(folder)
    print(f"{runs} runs lost nothing to {soak.sent.total()} signals, {soak.sent_while_saving} of them during a "
          f"background save: {dict(soak.sent)}")


if __name__ == "__main__":
    main()
