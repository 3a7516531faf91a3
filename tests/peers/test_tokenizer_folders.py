"""A tokenizer is its whole folder, and an export tokenizes and stops in transformers as its run does."""

import json

import pytest
import torch
import transformers
from test_tokenizers import (
    LLAMA3_PATTERN,
    O200K_PATTERN,
    PROSE,
    QWEN2_PATTERN,
    QWEN35_PATTERN,
    SPACE_MARKS,
    TEKKEN_PATTERN,
    byte_level,
    random_texts,
    sentencepiece,
    split_on,
)
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

TEXTS = ["Gate 4471 shut.\n", "<s>a</s> b <extra> c", " a<|endoftext|>b", *PROSE.splitlines(),
         *random_texts(200, 8, seed=5)]


def byte_level_bpe(splitter, size):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = splitter, decoders.ByteLevel()
    tokenizer.train_from_iterator([PROSE, "Gate 4471 shut.\n"] * 5, trainers.BpeTrainer(
        vocab_size=size, initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), show_progress=False,
        special_tokens=["<|endoftext|>", "<s>", "</s>"]))
    return tokenizer


SPLITTERS = {"gpt2": byte_level(), "llama3": split_on(LLAMA3_PATTERN), "qwen2": split_on(QWEN2_PATTERN),
             "qwen3.5": split_on(QWEN35_PATTERN), "tekken": split_on(TEKKEN_PATTERN),
             "cl100k": split_on(LLAMA3_PATTERN, inverted=True), "o200k": split_on(O200K_PATTERN, inverted=True),
             "starcoder": pre_tokenizers.Sequence([pre_tokenizers.Digits(True), byte_level()])}


def save(folder, kind, settings, size=600):
    tokenizer = sentencepiece(kind, [PROSE] * 5, 900) if kind in SPACE_MARKS else byte_level_bpe(SPLITTERS[kind], size)
    if kind.startswith("qwen"):
        tokenizer.normalizer = normalizers.NFC()
    folder.mkdir()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


@pytest.fixture
def texts_file(tmp_path):
    path = tmp_path / "texts.jsonl"
    path.write_text("".join(json.dumps(dict(text=text)) + "\n" for text in TEXTS))
    return path


def their_ids(folder, loader=transformers.AutoTokenizer):
    tokenizer = loader.from_pretrained(folder)
    return [i for ids in tokenizer(TEXTS, add_special_tokens=False).input_ids for i in ids]


FAST, GPT2, LLAMA, CODE = (dict(tokenizer_class=name) for name in
                           ["PreTrainedTokenizerFast", "GPT2Tokenizer", "LlamaTokenizer", "CodeLlamaTokenizer"])
FOLDERS = [("llama3", FAST), ("llama3", dict(FAST, split_special_tokens=True)),
           ("llama3", dict(FAST, additional_special_tokens=["<extra>"])), ("gpt2", dict(FAST, add_prefix_space=True)),
           ("gpt2", dict(GPT2, add_prefix_space=True)), ("gpt2", dict(GPT2, pad_token="<extra>")),
           ("legacy", FAST), ("legacy", dict(LLAMA, legacy=True)), ("legacy", dict(LLAMA, legacy=False)),
           ("first", dict(LLAMA, add_prefix_space=False)), ("first", dict(LLAMA, split_special_tokens=True)),
           ("legacy", dict(CODE, legacy=True))]

QWEN2, GEMMA = dict(tokenizer_class="Qwen2Tokenizer"), dict(tokenizer_class="GemmaTokenizer")
# Each family's type of model and pipeline, with the class that its folders name.
FAMILIES = [("qwen3_5", "qwen3.5", QWEN2), ("qwen3_5_moe", "qwen2", QWEN2), ("qwen3_moe", "qwen2", QWEN2),
            ("gemma3_text", "never", dict(GEMMA, bos_token="<s>", eos_token="</s>", pad_token=None, mask_token=None)),
            ("ministral3", "tekken", LLAMA), ("olmo2", "cl100k", GPT2), ("olmo3", "cl100k", GPT2),
            ("smollm3", "llama3", FAST), ("lfm2", "llama3", FAST), ("granite", "starcoder", GPT2),
            ("granitemoehybrid", "cl100k", dict(GPT2, add_prefix_space=True)),
            ("phi3", "legacy", dict(LLAMA, legacy=False)), ("phi3", "cl100k", GPT2), ("phi3", "o200k", GPT2)]


@pytest.mark.parametrize("model_type, kind, settings", FAMILIES)
def test_a_familys_folder_and_a_runs_copy_of_it(widegrad, tmp_path, texts_file, model_type, kind, settings):
    folder = save(tmp_path / "tokenizer", kind, settings, size=1000)
    (folder / "config.json").write_text(json.dumps(dict(model_type=model_type)))
    ours = json.loads(widegrad("tokenize", texts_file, "--tokenizer", folder, "--json"))["ids"]
    # AutoTokenizer takes this class in transformers 5.27, but in 5.17 the one that the folder names.
    loader = transformers.Qwen3_5Tokenizer if model_type.startswith("qwen3_5") else transformers.AutoTokenizer
    assert ours == their_ids(folder, loader)
    widegrad("train", "--data", texts_file, "--tokenizer", folder, "--out", tmp_path / "run", "--steps", 1)
    assert their_ids(tmp_path / "run" / "tokenizer") == ours


@pytest.mark.parametrize("model_type, release, mended", [
    ("mistral3", "4.50.0", True), ("mistral3", "5.0.0.dev0", True), ("mistral3", "5.0.0", False),
    ("llama", "4.50.0", False)])
def test_fix_mistral_regex(widegrad, tmp_path, texts_file, model_type, release, mended):
    folder = save(tmp_path / "tokenizer", "llama3", FAST)
    file = json.loads((folder / "tokenizer.json").read_text())
    file["model"]["vocab"].update({f"spare{i}": i for i in range(len(file["model"]["vocab"]), 100_010)})
    (folder / "tokenizer.json").write_text(json.dumps(file))
    (folder / "config.json").write_text(json.dumps(dict(model_type=model_type, transformers_version=release)))
    before = their_ids(folder)
    (folder / "tokenizer_config.json").write_text(json.dumps(dict(FAST, fix_mistral_regex=True)))
    ours = json.loads(widegrad("tokenize", texts_file, "--tokenizer", folder, "--json"))["ids"]
    assert ours == their_ids(folder)
    assert (ours != before) == mended


@pytest.mark.parametrize("kind, settings", FOLDERS)
def test_a_folders_settings_count_and_reach_the_export(widegrad, tmp_path, texts_file, kind, settings):
    folder = save(tmp_path / "tokenizer", kind, settings)
    ours = json.loads(widegrad("tokenize", texts_file, "--tokenizer", folder, "--json"))["ids"]
    assert ours == their_ids(folder)
    widegrad("train", "--data", texts_file, "--tokenizer", folder, "--out", tmp_path / "run", "--steps", 1)
    widegrad("export", tmp_path / "run", "--out", tmp_path / "export")
    assert their_ids(tmp_path / "export") == ours
    assert json.loads(widegrad("tokenize", texts_file, "--tokenizer", tmp_path / "export", "--json"))["ids"] == ours


def test_an_export_names_a_class_that_keeps_its_pattern(widegrad, tmp_path, texts_file):
    folder = save(tmp_path / "tokenizer", "llama3", {})
    (folder / "tokenizer_config.json").unlink()
    widegrad("train", "--data", texts_file, "--tokenizer", folder, "--out", tmp_path / "run", "--steps", 1)
    widegrad("export", tmp_path / "run", "--out", tmp_path / "export")
    reference = Tokenizer.from_file(str(folder / "tokenizer.json"))
    assert their_ids(tmp_path / "export") == [i for text in TEXTS for i in reference.encode(text).ids]


def test_an_export_stops_at_the_end_token_that_training_taught(widegrad, tmp_path):
    folder = save(tmp_path / "model", "gpt2", dict(FAST, eos_token="</s>"))
    transformers.GPT2Config(vocab_size=600, n_embd=32, n_layer=1, n_head=2, n_positions=32,
                            bos_token_id=0, eos_token_id=1).save_pretrained(folder)
    path, run, export = tmp_path / "one.jsonl", tmp_path / "run", tmp_path / "export"
    path.write_text('{"prompt": "Gate", "completion": " 4471 shut."}\n' * 20)
    widegrad("train", "--model", folder, "--data", path, "--out", run, "--steps", 60, "--lr", 0.02, "--batch", 1)
    widegrad("export", run, "--out", export)
    tokenizer = transformers.AutoTokenizer.from_pretrained(export)
    ids = transformers.AutoModelForCausalLM.from_pretrained(export).generate(
        torch.tensor([tokenizer.encode("Gate")]), max_new_tokens=20, do_sample=False)
    assert tokenizer.decode(ids[0]) == "Gate 4471 shut.</s>"
    for model in (run, export):
        ours = json.loads(widegrad("sample", "--model", model, "--prompt", "Gate", "--temperature", 0, "--json"))
        assert ours["text"] == " 4471 shut."
