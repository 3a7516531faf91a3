"""Chats, beside transformers' apply_chat_template, and a tuned model's answers in both."""

import importlib.util
import json
import pathlib
import subprocess

import datasets
import pytest
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

INSTRUCT, BASE = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-135M"
CHATML = dict(eos_token="<|im_end|>", extra_special_tokens=["<|im_start|>"])
LLAMA3 = dict(bos_token="<|begin_of_text|>", eos_token="<|eot_id|>",
              extra_special_tokens=["<|start_header_id|>", "<|end_header_id|>"])
SENTENCEPIECE = dict(bos_token="<s>", eos_token="</s>")
SPECIAL_TOKENS = {"chatml": CHATML, "smollm2": CHATML, "qwen2": CHATML, "qwen2.5": CHATML, "qwen3": CHATML,
                  "llama3": LLAMA3, "llama3.1": LLAMA3, "llama3.2": LLAMA3, "tinyllama": SENTENCEPIECE,
                  "mistral": SENTENCEPIECE,
                  "mistral-v0.3": dict(SENTENCEPIECE, extra_special_tokens=["[INST]", "[/INST]"])}
# The files that the trl package ships, with the format that each is.
TEMPLATES = {"smollm2": "smollm2", "qwen2": "qwen2", "qwen2_5": "qwen2.5", "qwen3": "qwen3", "llama3": "llama3",
             "llama3_1": "llama3.1", "llama3_2": "llama3.2", "mistral": "mistral"}


def chat(*contents, system=None):
    turns = [dict(role=["user", "assistant"][i % 2], content=text) for i, text in enumerate(contents)]
    return turns if system is None else [dict(role="system", content=system), *turns]


CHATS = [chat("Hi", "Hello!"),
         chat("What is two and two?", "Four.", "And twice that?", "Eight, I think.", "Thanks", "Any time."),
         chat("Où est Tōkyō?", "東京は日本にあります。", "  Spaces \n", "\n stay or go \u00a0", system=" Be brief.\n"),
         chat("Think first.", "<think>\nHmm.\n</think>\n\nDone.", "Again.", "<think>\nAha.\n</think>\n\nYes."),
         chat("Say nothing.", "", "{{ 'Or' }} {bos}{date}", "{% this %}")]


def write_chats(path, chats):
    path.write_text("".join(json.dumps(dict(messages=messages)) + "\n" for messages in chats))
    return path


def toy_tokenizer(special_tokens, template=None):
    """Most of these models are gated, so their templates run on a vocabulary trained here."""
    if special_tokens.get("bos_token") == "<s>":
        tokenizer, alphabet = Tokenizer(models.BPE(byte_fallback=True)), []
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
        tokenizer.decoder = decoders.Metaspace(prepend_scheme="first", split=False)
    else:
        tokenizer, alphabet = Tokenizer(models.BPE()), pre_tokenizers.ByteLevel.alphabet()
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = decoders.ByteLevel()
    texts = [message["content"] for messages in CHATS for message in messages] + [bytes(range(32, 127)).decode()]
    tokenizer.train_from_iterator(texts, trainers.BpeTrainer(vocab_size=400, initial_alphabet=alphabet,
                                                             max_token_length=5, show_progress=False))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, chat_template=template, **special_tokens)


def chats_for(name):
    return [messages for messages in CHATS if name != "mistral-v0.3" or messages[0]["role"] != "system"]


def their_ids(tokenizer, chats, name=""):
    if name == "qwen3":  # it rewrites earlier answers, so each is trained as the last of a chat
        chats = [whole[:i + 1] for whole in chats for i, said in enumerate(whole) if said["role"] == "assistant"]
    return [i for messages in chats for i in tokenizer.apply_chat_template(messages, return_dict=False)]


def our_ids(widegrad, folder, path, *flags):
    return json.loads(widegrad("tokenize", path, "--tokenizer", folder, "--json", *flags))["ids"]


def shipped_templates():
    return pathlib.Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"


@pytest.mark.parametrize("file, name", TEMPLATES.items())
def test_a_published_template_is_recognised_and_gives_its_ids(widegrad, tmp_path, file, name):
    tokenizer = toy_tokenizer(SPECIAL_TOKENS[name], (shipped_templates() / f"{file}.jinja").read_text())
    tokenizer.save_pretrained(tmp_path)
    path = write_chats(tmp_path / "chats.jsonl", CHATS)
    expected = their_ids(tokenizer, CHATS, name)
    assert our_ids(widegrad, tmp_path, path) == expected
    assert our_ids(widegrad, tmp_path, path, "--chat-format", name) == expected


def test_parquet_that_datasets_writes_has_the_same_chats(widegrad, hub_model, tmp_path):
    """Where the messages differ in their keys, it stores each as JSON."""
    marked = [[*messages[:-1], dict(messages[-1], weight=1)] for messages in CHATS]
    for chats in (CHATS, marked):
        path = write_chats(tmp_path / "chats.jsonl", chats)
        datasets.Dataset.from_json(str(path), cache_dir=tmp_path / "cache").to_parquet(tmp_path / "chats.parquet")
        folder = hub_model(INSTRUCT)
        assert our_ids(widegrad, folder, tmp_path / "chats.parquet") == our_ids(widegrad, folder, path)


@pytest.mark.parametrize("name", SPECIAL_TOKENS)
def test_a_base_models_export_has_the_formats_template(widegrad, tmp_path, name):
    own = {key: text for key, text in SPECIAL_TOKENS[name].items() if key == "bos_token"}
    toy_tokenizer(dict(own, eos_token="</s>")).save_pretrained(tmp_path / "base")
    path = write_chats(tmp_path / "chats.jsonl", chats_for(name))
    widegrad("train", "--model", "llama-tiny", "--tokenizer", tmp_path / "base", "--chat-format", name,
             "--data", path, "--out", tmp_path / "run", "--seq-len", 256, "--steps", 1)
    widegrad("export", tmp_path / "run", "--out", tmp_path / "export")
    expected = our_ids(widegrad, tmp_path / "base", path, "--chat-format", name)
    exported = transformers.AutoTokenizer.from_pretrained(tmp_path / "export")
    assert their_ids(exported, chats_for(name), name) == expected
    assert our_ids(widegrad, tmp_path / "export", path) == expected


def test_smollm2_scores_each_chat_as_alone(widegrad, hub_model, tmp_path):
    folder, path = hub_model(INSTRUCT), write_chats(tmp_path / "chats.jsonl", CHATS)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()
    assert our_ids(widegrad, folder, path) == their_ids(tokenizer, CHATS)
    total, count = 0.0, 0
    for messages in CHATS:
        text = tokenizer.apply_chat_template(messages, tokenize=False)
        encoding = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)
        answers = []
        for i in (i for i, message in enumerate(messages) if message["role"] == "assistant"):
            start = len(tokenizer.apply_chat_template(messages[:i], tokenize=False, add_generation_prompt=True))
            answers.append((start, start + len(messages[i]["content"] + "<|im_end|>")))
        scored = torch.tensor([any(a < stop and start < b for a, b in answers)
                               for start, stop in encoding.offset_mapping[1:]])
        ids = torch.tensor(encoding.input_ids)
        with torch.no_grad():
            losses = torch.nn.functional.cross_entropy(model(ids[None, :-1]).logits[0], ids[1:], reduction="none")
        total += losses[scored].sum().item()
        count += scored.sum().item()
    for seq_len, ranks in [(100, 1), (192, 2), (1024, 3)]:
        ours = json.loads(widegrad("eval", "--model", folder, "--data", path, "--seq-len", seq_len,
                                   "--ranks", ranks, "--json"))
        print(f"{ours['loss']:.6f} and {total / count:.6f} over {count} targets")
        assert ours["tokens"] == count
        assert ours["loss"] == pytest.approx(total / count, abs=1e-4)


THINGS = ("rain bread chess Paris iron tea jazz whales snow maps clocks salt owls trains glass silk "
          "rivers honey stars coins wool ships moss drums").split()
QUESTIONS = ["Tell me about lamps.", "Tell me about foxes."]


def our_answers(binary, *flags):
    done = subprocess.run([binary, "chat", *flags, "--temperature", "0", "--tokens", "30", "--json"],
                          input="\n".join(QUESTIONS), capture_output=True, text=True, check=True)
    return [json.loads(line) for line in done.stdout.splitlines()]


@pytest.mark.parametrize("name, flags", [(INSTRUCT, []), (BASE, ["--chat-format", "chatml"])],
                         ids=["instruct", "base"])
def test_a_tuned_model_answers_anew_and_stops(widegrad, binary, hub_model, tmp_path, name, flags):
    turns = [(f"Tell me about {thing}.", f"Arr, {thing} be fine!") for thing in THINGS]
    chats = [chat(*turn) for turn in turns] + [chat(*a, *b) for a, b in zip(turns[:12], turns[12:], strict=True)]
    path, run, export = write_chats(tmp_path / "chats.jsonl", chats), tmp_path / "run", tmp_path / "export"
    widegrad("train", "--model", hub_model(name), "--data", path, "--out", run, "--lora-rank", 8, "--lr", 1e-3,
             "--seq-len", 128, "--batch", 2, "--steps", 24, *flags)
    before, after = our_answers(binary, "--model", hub_model(name), *flags), our_answers(binary, "--model", run)
    print(before, after)
    assert not any("Arr" in answer["text"] for answer in before)
    assert [answer["text"] for answer in after] == ["Arr, lamps be fine!", "Arr, foxes be fine!"]
    assert all(answer["stopped"] for answer in after)
    assert after[1]["cached_tokens"] >= after[0]["prompt_tokens"] + len(after[0]["ids"]) - 1

    widegrad("export", run, "--out", export)
    tokenizer = transformers.AutoTokenizer.from_pretrained(export)
    inputs = tokenizer.apply_chat_template(chat(QUESTIONS[0]), add_generation_prompt=True, return_tensors="pt")
    model = transformers.AutoModelForCausalLM.from_pretrained(export)
    ids = model.generate(**inputs, max_new_tokens=30, do_sample=False)[0, inputs.input_ids.shape[1]:].tolist()
    assert ids == after[0]["ids"] + [tokenizer.convert_tokens_to_ids("<|im_end|>")]
