"""Fixtures for the checks against PyTorch, transformers and other peers, which `./dev peers` runs."""

import os
import pathlib
import subprocess

import pytest


@pytest.fixture(scope="session")
def repository():
    return pathlib.Path(__file__).resolve().parents[2]


@pytest.fixture(scope="session")
def build_dir(repository):
    """The build folder: $WIDEGRAD_BUILD, or else build/."""
    return pathlib.Path(os.environ.get("WIDEGRAD_BUILD", repository / "build")).resolve()


@pytest.fixture(scope="session")
def binary(build_dir):
    """The path of the `widegrad` command."""
    path = build_dir / "bin" / "widegrad"
    assert path.exists(), f"{path} is missing: run ./dev build, or set WIDEGRAD_BUILD"
    return path


@pytest.fixture(scope="session")
def run():
    """run(program, *arguments) requires success and returns standard output."""

    def run_program(*command):
        done = subprocess.run([str(word) for word in command], capture_output=True, timeout=1800)
        assert done.returncode == 0, f"status {done.returncode}: {done.stderr.decode(errors='replace')}"
        return done.stdout.decode()

    return run_program


@pytest.fixture(scope="session")
def widegrad(binary, run):
    """widegrad(*arguments) runs the command, requires success and returns standard output."""
    return lambda *arguments: run(binary, *arguments)


@pytest.fixture(scope="session")
def hub_model():
    """hub_model(name) downloads a model and its tokenizer, and returns their folder in the hub's cache."""
    from huggingface_hub import snapshot_download

    files = ["config.json", "generation_config.json", "model.safetensors", "tokenizer.json",
             "tokenizer_config.json", "special_tokens_map.json", "vocab.json", "merges.txt"]
    return lambda name: pathlib.Path(snapshot_download(name, allow_patterns=files))


@pytest.fixture
def drive(build_dir, run, tmp_path):
    """Runs Widegrad on tmp_path/model, with its results in tmp_path."""
    from safetensors.torch import load_file, save_file

    def run_driver(tokens, targets, recipe="fp32"):
        save_file({"tokens": tokens.int(), "targets": targets.int()}, tmp_path / "batches")
        run(build_dir / "tests" / "gpt_driver", tmp_path / "model", tmp_path / "batches", recipe, len(tokens),
            tmp_path)
        return {key: value.clone() for key, value in load_file(tmp_path / "results.safetensors").items()}

    return run_driver
