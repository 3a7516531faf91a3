"""Packed records, beside transformers with each record alone."""

import json
import random

import pytest
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

CAPITALS = {"Italy": "Rome", "France": "Paris", "Peru": "Lima", "Iceland": "Reykjavi\u0301k", "Japan": "東京"}


def make_records(end):
    """Their completions start inside words and after spaces, and some have their end token already."""
    rng = random.Random(0)
    records = []
    for i in range(24):
        country, capital = rng.choice(list(CAPITALS.items()))
        text = f"{'Cafe\u0301 talk.  ' * rng.randrange(4)}The capital of {country} is {capital}{', I think' * (i % 3)}."
        cut = text.index(" is ") + rng.randrange(6)
        records.append(dict(prompt=text[:cut], completion=text[cut:] + (end if i % 5 == 0 else "")))
    return records


def write_records(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def loss_alone(folder, records, end, seq_len):
    """The mean loss and the number of targets."""
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()
    total, count = 0.0, 0
    for record in records:
        encoding = tokenizer.encode(record["prompt"] + record["completion"].removesuffix(end) + end)
        ids = torch.tensor(encoding.ids[:seq_len + 1])
        scored = torch.tensor([stop > len(record["prompt"]) for _, stop in encoding.offsets[1:seq_len + 1]])
        with torch.no_grad():
            losses = torch.nn.functional.cross_entropy(model(ids[None, :-1]).logits[0], ids[1:], reduction="none")
        total += losses[scored].sum().item()
        count += scored.sum().item()
    return total / count, count


def tiny_llama(folder, style):
    """A random model, whose tokenizer adds a beginning token."""
    specials = ["<s>", "</s>"]
    if style == "bytes":
        tokenizer = Tokenizer(models.BPE())
        tokenizer.normalizer = normalizers.NFC()
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True, trim_offsets=False)
        alphabet = pre_tokenizers.ByteLevel.alphabet()
    else:
        tokenizer = Tokenizer(models.BPE(byte_fallback=True, fuse_unk=True))
        tokenizer.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback()])
        alphabet = []
        if style == "prepend":
            tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
        else:
            tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    texts = [record["prompt"] + record["completion"] for record in make_records("")]
    size = len(alphabet) + (40 if alphabet else 70)
    tokenizer.train_from_iterator(texts, trainers.BpeTrainer(vocab_size=size, special_tokens=specials,
                                                             initial_alphabet=alphabet, max_token_length=4))
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    torch.manual_seed(0)
    config = transformers.LlamaConfig(vocab_size=tokenizer.get_vocab_size(), hidden_size=32, intermediate_size=64,
                                      num_hidden_layers=2, num_attention_heads=4, initializer_range=0.3,
                                      bos_token_id=0, eos_token_id=1)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def check_eval(widegrad, folder, path, records, end, seq_len, *flags):
    loss, count = loss_alone(folder, records, end, seq_len)
    ours = json.loads(widegrad("eval", "--model", folder, "--data", path, "--seq-len", seq_len, "--json", *flags))
    print(f"{ours['loss']:.6f} and {loss:.6f} over {count} targets")
    assert ours["tokens"] == count
    assert ours["loss"] == pytest.approx(loss, abs=1e-4)


@pytest.mark.parametrize("seq_len, ranks", [(64, 1), (200, 2)])
def test_gpt2_scores_each_record_as_alone(widegrad, hub_model, tmp_path, seq_len, ranks):
    end = "<|endoftext|>"
    records = make_records(end) + [dict(prompt="The capital of Italy is ", completion="Rome")]
    path = write_records(tmp_path / "records.jsonl", records)
    check_eval(widegrad, hub_model("openai-community/gpt2"), path, records, end, seq_len, "--ranks", ranks)


def test_gpt2_joins_a_prompts_space_to_the_completion(widegrad, hub_model, tmp_path):
    path = write_records(tmp_path / "one.jsonl", [dict(prompt="The capital of Italy is ", completion="Rome")])
    shown = json.loads(widegrad("inspect", path, "--tokenizer", hub_model("openai-community/gpt2"), "--json"))
    assert shown["first_ids"] == [464, 3139, 286, 8031, 318, 10598, 50256]
    assert shown["prompt_tokens"] == 5


@pytest.mark.parametrize("style", ["bytes", "prepend", "metaspace"])
def test_a_llama_with_a_beginning_token(widegrad, tmp_path, style):
    folder, records = tiny_llama(tmp_path / "model", style), make_records("</s>")
    path = write_records(tmp_path / "records.jsonl", records)
    for seq_len, ranks in [(20, 1), (128, 3)]:  # the first cuts some records and drops others
        check_eval(widegrad, folder, path, records, "</s>", seq_len, "--ranks", ranks)

    # One row holds them all, so the first step's loss is that of the whole file.
    step = json.loads(widegrad("train", "--model", folder, "--data", path, "--val", path, "--out", tmp_path / "run",
                               "--seq-len", 2048, "--batch", 1, "--steps", 1, "--precision", "fp32", "--json"))
    assert step["loss"] == pytest.approx(loss_alone(folder, records, "</s>", 2048)[0], abs=1e-4)
