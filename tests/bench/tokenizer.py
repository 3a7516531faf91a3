"""Measures `widegrad tokenize` beside Hugging Face's tokenizers, on the same text and cores.

Widegrad's time is the whole command's: it starts, loads the tokenizer, reads the text and writes a synced shard.
Hugging Face's is only its call of encode_batch_fast() on text that is already in memory and cut into pieces, at
whichever piece size suits it best. The two take turns, and each keeps its best time.
"""

import argparse
import os
import re
import subprocess
import tempfile
import time
from pathlib import Path

import numpy
from huggingface_hub import snapshot_download
from tokenizers import Tokenizer

PIECE_SIZES = (500, 4000, 64000)
WORD_END = re.compile(r"(?<=\S) ")


def cut(text, size):
    """Pieces of about `size` characters, whose ids are those of the whole text."""
    pieces, begin = [], 0
    while match := WORD_END.search(text, begin + size):
        pieces.append(text[begin:match.start()])
        begin = match.start()
    return pieces + [text[begin:]]


def timed(action):
    start = time.perf_counter()
    result = action()
    return time.perf_counter() - start, result


def read_shard(path):
    version = numpy.fromfile(path, "<i4", 2)[1]
    return numpy.fromfile(path, "<u2" if version == 1 else "<u4", offset=1024)


def compare(binary, name, text, repeats, scratch):
    """The best seconds of Widegrad and of Hugging Face."""
    folder = name if Path(name).is_dir() else snapshot_download(name, allow_patterns=["tokenizer.json"])
    reference = Tokenizer.from_file(f"{folder}/tokenizer.json")
    source, shard = scratch / "text.txt", scratch / "tokens.bin"
    source.write_bytes(text.encode())
    command = [binary, "tokenize", "--tokenizer", folder, source, "--out", shard]
    ours, theirs = [], []
    for _ in range(repeats):
        for size in PIECE_SIZES:
            ours.append(timed(lambda: subprocess.run(command, check=True, capture_output=True))[0])
            pieces = cut(text, size)
            seconds, encodings = timed(lambda: reference.encode_batch_fast(pieces, add_special_tokens=False))
            theirs.append(seconds)
    if not numpy.array_equal(read_shard(shard), numpy.concatenate([encoding.ids for encoding in encodings])):
        raise SystemExit(f"{name}: the ids differ")
    return min(ours), min(theirs)


def main():
    repository = Path(__file__).resolve().parents[2]
    build = Path(os.environ.get("WIDEGRAD_BUILD", repository / "build"))
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tokenizers", nargs="*", default=["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"],
                        help="folders, or names on the hub")
    parser.add_argument("--text", type=Path, help="a UTF-8 file (default: this repository's docs and sources)")
    parser.add_argument("--megabytes", type=int, default=16, help="the text is repeated up to this size")
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument("--binary", type=Path, default=build / "bin" / "widegrad")
    options = parser.parse_args()

    own = [path for pattern in ("docs/*.md", "core/*.*", "nn/*.*", "apps/*/*.cpp") for path in sorted(repository.glob(pattern))]
    sample = b"".join(path.read_bytes() for path in ([options.text] if options.text else own))
    copies = max(1, round(options.megabytes * 1e6 / len(sample)))
    megabytes = copies * len(sample) / 1e6
    print(f"{megabytes:.1f} MB of text on {len(os.sched_getaffinity(0))} cores")
    with tempfile.TemporaryDirectory() as scratch:
        for name in options.tokenizers:
            ours, theirs = compare(options.binary, name, sample.decode() * copies, options.repeats, Path(scratch))
            print(f"{name}: Widegrad {megabytes / ours:.1f} MB/s, Hugging Face {megabytes / theirs:.1f} MB/s, "
                  f"ratio {theirs / ours:.1f}; the ids are equal")


if __name__ == "__main__":
    main()
