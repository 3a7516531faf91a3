"""DPO beside PyTorch, base models that learn to stop, and answers in batches."""

import copy
import json
import os
import pathlib
import subprocess
import sys

import peft
import pytest
import torch
import transformers
from test_chats import BASE, CHATML, INSTRUCT, THINGS, chat, our_answers, shipped_templates, toy_tokenizer, write_chats
from test_lora import GPT2, load, random_adapter
from tiny_models import random_model

PAIRS = [(chat("Hi"), "Hello!", "Go away, I think."),
         (chat("What is two and two?", "Four.", "And twice that?"), "Eight.", "Spaces stay"),
         (chat("Say nothing.", system="Be brief."), "Done.", "Any time. Any time. Thanks")]
BETA, LR, STEPS = 0.3, 2e-3, 5


def write_lines(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def log_probability(model, tokenizer, prompt, answer):
    start = tokenizer.apply_chat_template(prompt, add_generation_prompt=True, return_dict=False)
    whole = tokenizer.apply_chat_template([*prompt, dict(role="assistant", content=answer)], return_dict=False)
    ids = torch.tensor(whole[:len(whole) - whole[::-1].index(tokenizer.eos_token_id)])
    losses = torch.nn.functional.cross_entropy(model(ids[None, :-1]).logits[0], ids[1:], reduction="none")
    return -losses[len(start) - 1:].sum()


def preferences(model, tokenizer):
    return torch.stack([log_probability(model, tokenizer, prompt, chosen)
                        - log_probability(model, tokenizer, prompt, rejected) for prompt, chosen, rejected in PAIRS])


def dpo_twin(model, reference, tokenizer):
    """The loss, the margin and the accuracy of each step."""
    with torch.no_grad():
        before = preferences(reference, tokenizer)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=LR, betas=(0.9, 0.95),
                                  weight_decay=0)
    for _ in range(STEPS):
        margins = preferences(model, tokenizer) - before
        loss = -torch.nn.functional.logsigmoid(BETA * margins).mean()
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        yield loss.item(), margins.mean().item(), (margins > 1e-4).float().mean().item()


@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
@pytest.mark.parametrize("flags", [[], ["--ranks", 2], ["--ranks", 2, "--zero", 3, "--recompute", "--micro-batch", 1]],
                         ids=["alone", "ranks", "sharded"])
def test_dpo_follows_pytorch_across_a_resume(widegrad, tmp_path, lora, flags):
    tokenizer = toy_tokenizer(CHATML, (shipped_templates() / "qwen2_5_vl.jinja").read_text())
    reference = random_model("llama", len(tokenizer)).eval()
    reference.save_pretrained(tmp_path / "base")
    tokenizer.save_pretrained(tmp_path / "base")
    model = copy.deepcopy(reference)
    if lora:
        model = random_adapter(model, tmp_path / "adapter", target_modules="all-linear")
        flags = [*flags, "--adapter", tmp_path / "adapter"]
    data = write_lines(tmp_path / "pairs.jsonl", [
        dict(prompt=prompt, chosen=chat("", chosen)[1:], rejected=chat("", rejected)[1:])
        for prompt, chosen, rejected in PAIRS])
    widegrad("train", "--model", tmp_path / "base", "--data", data, "--val", data, "--out", tmp_path / "run",
             "--batch", len(PAIRS), "--steps", STEPS, "--lr", LR, "--schedule", "constant", "--warmup", 0,
             "--weight-decay", 0, "--precision", "fp32", "--dpo-beta", BETA, "--stop-after", 2, *flags)
    widegrad("train", "--out", tmp_path / "run")
    ours = [json.loads(line) for line in (tmp_path / "run/metrics.jsonl").read_text().splitlines()]
    twin = list(dpo_twin(model, reference, tokenizer))
    print(twin, max(abs(step["loss"] - loss) for step, (loss, _, _) in zip(ours, twin, strict=True)))
    assert twin[-1][0] < 0.8 * twin[0][0]
    for step, (loss, margin, accuracy) in zip(ours, twin, strict=True):
        assert step["loss"] == pytest.approx(loss, abs=1e-4)
        assert step["margin"] == pytest.approx(margin, rel=1e-3, abs=1e-3)
        assert step["accuracy"] == pytest.approx(accuracy) or step["step"] == 1
    score = json.loads(widegrad("eval", "--model", tmp_path / "run", "--data", data, "--json"))
    assert score["loss"] == pytest.approx(ours[-1]["val_loss"], abs=1e-6) and score["pairs"] == len(PAIRS)


def hundred_chats(path):
    forms = [("Tell me about {}.", "Arr, {} be fine!"), ("What do you think of {}?", "I be fond of {}, matey."),
             ("Do you like {}?", "Aye, {} please me."), ("Describe {}.", "Why, {} be a wonder of the seas.")]
    things = [*THINGS, "ropes"]
    return write_chats(path, [chat(ask.format(thing), say.format(thing)) for thing in things for ask, say in forms])


def greedy(model, tokenizer, **settings):
    question = chat("Tell me about lamps.")
    inputs = tokenizer.apply_chat_template(question, add_generation_prompt=True, return_tensors="pt")
    ids = model.generate(**inputs, max_new_tokens=30, do_sample=False, **settings)
    return ids[0, inputs.input_ids.shape[1]:].tolist()


@pytest.fixture(scope="module")
def tuned_base(widegrad, hub_model, tmp_path_factory):
    """tuned_base(name) is a folder with a LoRA run on 100 chats, its export and its adapter."""
    made = {}

    def tune(name):
        if name not in made:
            hub_model(name)
            folder = made[name] = tmp_path_factory.mktemp("tuned")
            widegrad("train", "--model", name, "--data", hundred_chats(folder / "chats.jsonl"), "--out", folder / "run",
                     "--chat-format", "chatml", "--lora-rank", 8)
            widegrad("export", folder / "run", "--out", folder / "export")
            widegrad("export", folder / "run", "--out", folder / "adapter", "--adapter-only")
        return made[name]

    return tune


@pytest.mark.parametrize("name", [GPT2, BASE])
def test_a_base_model_learns_to_stop_with_default_flags(widegrad, binary, tuned_base, name):
    folder = tuned_base(name)
    answers = our_answers(binary, "--model", folder / "run")
    print(answers)
    assert all(answer["stopped"] and "be" in answer["text"] for answer in answers)
    assert our_answers(binary, "--model", name, "--adapter", folder / "adapter") == answers
    drawn = widegrad("sample", "--model", folder / "run", "--data", folder / "chats.jsonl", "--tokens", 40)
    assert sum(json.loads(line)["stopped"] for line in drawn.splitlines()) >= 95
    assert (folder / "adapter/adapter_model.safetensors").stat().st_size < 12e6

    tokenizer = transformers.AutoTokenizer.from_pretrained(folder / "export")
    expected = answers[0]["ids"] + [tokenizer.convert_tokens_to_ids("<|im_end|>")]
    assert greedy(load(folder / "export"), tokenizer) == expected
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder / "adapter")
    adapted = peft.AutoPeftModelForCausalLM.from_pretrained(folder / "adapter", dtype=torch.float32)
    assert greedy(adapted, tokenizer, eos_token_id=tokenizer.eos_token_id) == expected
    print("PEFT with its base's own stop ids:", greedy(adapted, tokenizer))


def test_llama_cpp_converts_the_export_and_stops(binary, tuned_base):
    tools = pathlib.Path(os.environ.get("WIDEGRAD_LLAMA_CPP", "/nowhere"))
    if not (tools / "bin/llama-completion").exists():
        pytest.skip("WIDEGRAD_LLAMA_CPP names no folder with llama.cpp's programs and its converter")
    folder = tuned_base(BASE)
    subprocess.run([sys.executable, tools / "convert_hf_to_gguf.py", folder / "export", "--outtype", "f32",
                    "--outfile", folder / "model.gguf"], check=True, capture_output=True)
    done = subprocess.run([tools / "bin/llama-completion", "-m", folder / "model.gguf", "--jinja", "-st", "-p",
                           "Tell me about lamps.", "-n", "40", "--temp", "0", "--no-display-prompt"],
                          check=True, capture_output=True, text=True, stdin=subprocess.DEVNULL)
    assert done.stdout.strip() == our_answers(binary, "--model", folder / "run")[0]["text"] + " [end of text]"


@pytest.mark.parametrize("name", ["llama", "llama-biases"], ids=["untied", "tied"])
def test_pefts_trainable_tokens_come_in_train_and_go_out(widegrad, tmp_path, name):
    from test_lora import SEQ_LEN, one_window

    base = random_model(name, 256).eval()
    base.save_pretrained(tmp_path / "base")
    rows = {"embed_tokens": [101, 32]} | ({} if base.config.tie_word_embeddings else {"lm_head": [116]})
    model = random_adapter(base, tmp_path / "adapter", target_modules=["q_proj"], trainable_token_indices=rows)
    ids, data = one_window(tmp_path, tmp_path / "base")
    widegrad("train", "--model", tmp_path / "base", "--adapter", tmp_path / "adapter", "--data", data, "--val", data,
             "--out", tmp_path / "run", "--seq-len", SEQ_LEN, "--batch", 1, "--steps", STEPS, "--lr", 0.02,
             "--schedule", "constant", "--warmup", 0, "--weight-decay", 0, "--clip", 0, "--precision", "fp32")
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 0.02, (0.9, 0.95), weight_decay=0)
    for line in (tmp_path / "run/metrics.jsonl").read_text().splitlines():
        loss = model(ids, labels=ids).loss
        assert json.loads(line)["loss"] == pytest.approx(loss.item(), abs=1e-4)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    widegrad("export", tmp_path / "run", "--out", tmp_path / "ours", "--adapter-only")
    widegrad("export", tmp_path / "run", "--out", tmp_path / "merged")
    for ours in (peft.PeftModel.from_pretrained(load(tmp_path / "base"), tmp_path / "ours"), load(tmp_path / "merged")):
        assert ours(ids, labels=ids).loss.item() == pytest.approx(model(ids, labels=ids).loss.item(), abs=1e-4)


def test_answers_in_a_batch_are_those_drawn_alone_and_those_of_transformers(widegrad, hub_model, tmp_path):
    folder = hub_model(INSTRUCT)
    asked = [chat("Tell me about " + " and ".join(THINGS[i:2 * i + 1]) + ".") for i in range(12)]
    flags = ["sample", "--model", INSTRUCT, "--data", write_chats(tmp_path / "a.jsonl", asked), "--temperature", 0,
             "--tokens", 16]
    together = widegrad(*flags)
    assert together == widegrad(*flags, "--batch", 1)
    tokenizer, model = transformers.AutoTokenizer.from_pretrained(folder), load(folder)
    for messages, line in list(zip(asked, together.splitlines(), strict=True))[::4]:
        inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        ids = model.generate(**inputs, max_new_tokens=16, do_sample=False)[0, inputs.input_ids.shape[1]:].tolist()
        assert json.loads(line)["ids"] == [i for i in ids if i != tokenizer.eos_token_id]
