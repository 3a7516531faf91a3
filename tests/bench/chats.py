"""Times chats through a model's own template beside transformers, and answers in a batch beside one at a time.

    ./dev bench chats [--chats N] [--templates NAME...]
"""

import argparse
import importlib.util
import json
import os
import pathlib
import random
import subprocess
import tempfile
import time

import transformers
from huggingface_hub import snapshot_download

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROOT = pathlib.Path(__file__).resolve().parents[2]
BINARY = pathlib.Path(os.environ.get("WIDEGRAD_BUILD", ROOT / "build")) / "bin" / "widegrad"
WORDS = (ROOT / "docs" / "architecture.md").read_text().split()


def words(draw, least, most):
    start = draw.randrange(len(WORDS) - most)
    return " ".join(WORDS[start:start + draw.randint(least, most)])


def write_chats(path, count):
    """Of one to three rounds."""
    draw = random.Random(0)
    with path.open("w") as file:
        for _ in range(count):
            turns = [dict(role=role, content=words(draw, 5, most)) for _ in range(draw.randint(1, 3))
                     for role, most in (("user", 25), ("assistant", 60))]
            file.write(json.dumps(dict(messages=turns)) + "\n")


def timed(*arguments):
    """Seconds, and the peak MiB of the larger of the command and its helper."""
    began = time.perf_counter()
    done = subprocess.run(["/usr/bin/time", "-f", "%M", BINARY, *map(str, arguments)], stdout=subprocess.DEVNULL,
                          stderr=subprocess.PIPE, check=True)
    return time.perf_counter() - began, int(done.stderr.split()[-1]) / 1024


def their_seconds(tokenizer, path):
    """In batches, which is its fastest way. It finds no answers to score."""
    began = time.perf_counter()
    chats = [json.loads(line)["messages"] for line in path.open()]
    for first in range(0, len(chats), 1000):
        tokenizer.apply_chat_template(chats[first:first + 1000], return_dict=False)
    return time.perf_counter() - began


def time_templates(folder, scratch, count, names):
    shipped = pathlib.Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
    write_chats(scratch / "all.jsonl", count)
    write_chats(scratch / "tenth.jsonl", count // 10)
    for name in names:
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, model_max_length=10**6)
        # The comment keeps a built-in format from taking its place.
        tokenizer.chat_template = "{# #}" + (shipped / f"{name}.jinja").read_text()
        tokenizer.save_pretrained(scratch / name)
        (ours, peak), (_, small) = (timed("tokenize", scratch / file, "--tokenizer", scratch / name, "--json")
                                    for file in ("all.jsonl", "tenth.jsonl"))
        theirs = their_seconds(tokenizer, scratch / "all.jsonl")
        print(f"{name}: {count} chats in {ours:.1f} s, {ours / theirs:.2f} of transformers' {theirs:.1f} s; "
              f"{peak:.0f} MiB, and {small:.0f} for a tenth of them", flush=True)


def time_answers(folder, scratch):
    """Each side's fastest run counts, since a virtual machine is slow to hand out memory that has lain idle."""
    draw, path = random.Random(1), scratch / "prompts.jsonl"
    path.write_text("".join(json.dumps(dict(messages=[dict(role="user", content="Explain: " + words(draw, 5, 25))]))
                            + "\n" for _ in range(64)))
    rounds = [[timed("sample", "--model", folder, "--data", path, "--temperature", 0, "--tokens", 32,
                     "--batch", batch)[0] for batch in (64, 64, 1)] for _ in range(2)]
    print("seconds for a batch, a batch and one at a time:", [[round(each, 1) for each in row] for row in rounds])
    together, alone = min(min(row[:2]) for row in rounds), min(row[2] for row in rounds)
    print(f"64 answers of up to 32 tokens: {together:.1f} s, {together / alone:.2f} of {alone:.1f} s one at a time")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--chats", type=int, default=100_000)
    parser.add_argument("--templates", nargs="*", default=["smollm2", "qwen3", "qwen3_5_think"])
    arguments = parser.parse_args()
    folder = snapshot_download(MODEL, allow_patterns=["*.json", "model.safetensors"])
    with tempfile.TemporaryDirectory() as scratch:
        time_templates(folder, pathlib.Path(scratch), arguments.chats, arguments.templates)
        time_answers(folder, pathlib.Path(scratch))


if __name__ == "__main__":
    main()
