"""Models' own chat templates, beside transformers' apply_chat_template and its assistant masks."""

import collections
import json
import re
import subprocess

import pytest
import transformers
from test_chats import CHATML, INSTRUCT, chat, shipped_templates, toy_tokenizer

TOOLS = [{"type": "function", "function": {
    "name": "weather", "description": "Says what the sky does in a città.",
    "parameters": {"type": "object", "properties": {"place": {"type": "string", "description": "Where"},
                                                    "days": {"type": "integer", "description": "How far ahead"}},
                   "required": ["place"]}}}]
CALL = {"type": "function", "id": "abcdefghi",
        "function": {"name": "weather", "arguments": {"place": "Tōkyō", "days": 2}}}
RESULT = {"role": "tool", "name": "weather", "tool_call_id": "abcdefghi", "content": "Rain <all> day"}
RECORDS = {
    "one round": {"messages": chat("Hi", "Hello!")},
    "three rounds": {"messages": chat("Où?", "東京, I think.", " Two & two? ", "Four.", "Thanks", "Any {{ time }}.")},
    "a system message": {"messages": chat("Hi", "Hello!", "More", "No.", system="Be brief.")},
    "tools": {"messages": [*chat("Weather?"), {"role": "assistant", "content": "", "tool_calls": [CALL]}, RESULT,
                           {"role": "assistant", "content": "It will rain."}], "tools": TOOLS},
}


def tokenizer_for(template):
    """Whatever looks like one of its marks is a special token."""
    marks = set(re.findall(r"<[|｜][^\s<>'\"{}~+]{1,40}>|<\w+\|>|\[/?[A-Z_]{4,}]|<(?:start|end)_of_\w+>", template))
    return toy_tokenizer(dict(bos_token="<bos>", eos_token="<eos>", extra_special_tokens=sorted(marks)), template)


def theirs(tokenizer, record, **settings):
    return tokenizer.apply_chat_template(record["messages"], tools=record.get("tools"), return_dict=True, **settings)


def marked(tokenizer, encoding):
    """As `inspect` shows it."""
    text, mask = "", [0, *encoding["assistant_masks"], 0]
    edges = [i for i in range(len(mask) - 1) if mask[i] != mask[i + 1]]
    for number, (begin, end) in enumerate(zip([0, *edges], [*edges, None], strict=True)):
        piece = tokenizer.decode(encoding["input_ids"][begin:end])
        text += f"«{piece}»" if number % 2 else piece
    return text


def inspect(binary, folder, record):
    (folder / "record.jsonl").write_text(json.dumps(record))
    done = subprocess.run([binary, "inspect", folder / "record.jsonl", "--tokenizer", folder, "--json"],
                          capture_output=True, text=True)
    assert done.returncode in (0, 2), done.stderr
    return json.loads(done.stdout)["scored"] if done.returncode == 0 else done.stderr


def test_each_shipped_template_gives_its_text_and_its_mask_or_is_refused(binary, tmp_path):
    counts, masks = collections.Counter(), 0
    files = sorted(shipped_templates().glob("*.jinja"))
    for file in files:
        template = file.read_text()
        tokenizer = tokenizer_for(template)
        tokenizer.save_pretrained(tmp_path)
        has_mask = bool(re.search(r"{%-?\s*generation", template))
        for name, record in RECORDS.items():
            ours = inspect(binary, tmp_path, record)
            try:
                encoding = theirs(tokenizer, record, return_assistant_tokens_mask=has_mask)
            except Exception:
                counts[name, "transformers refuses"] += 1
                continue
            if isinstance(ours, str):
                assert "line 1" in ours and "chat template" in ours, (file.name, ours)
                counts[name, "refused"] += 1
                continue
            assert re.sub("[«»]", "", ours[-1]) == tokenizer.decode(encoding["input_ids"]), (file.name, name)
            assert "«" in ours[-1], (file.name, name)
            if has_mask:
                assert ours == [marked(tokenizer, encoding)], (file.name, name)
                masks += 1
            counts[name, "same"] += 1
    print(f"{len(files)} templates, {masks} masks", *sorted(counts.items()), sep="\n")
    assert sum(counts[name, "same"] for name in RECORDS) >= 0.8 * len(files) * len(RECORDS)
    assert counts["one round", "same"] + counts["tools", "same"] >= 0.8 * len(files) * 2


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think", "glm4moe", "nemotron_3_nano_training"])
def test_each_answer_of_a_thinking_model_follows_the_prompt_that_asks_for_it(binary, tmp_path, name):
    tokenizer = tokenizer_for((shipped_templates() / f"{name}.jinja").read_text())
    tokenizer.save_pretrained(tmp_path)
    messages = chat("One?", "Yes.", "Two?", "No.")
    messages[1]["reasoning_content"], messages[3]["reasoning_content"] = "First thought", "Second thought"
    texts = inspect(binary, tmp_path, {"messages": messages})
    assert len(texts) == 2
    for text, count in zip(texts, (2, 4), strict=True):
        assert re.sub("[«»]", "", text) == tokenizer.apply_chat_template(messages[:count], tokenize=False)
        prompt = tokenizer.apply_chat_template(messages[:count - 1], tokenize=False, add_generation_prompt=True)
        assert text.count("«") == 1 and prompt.startswith(text.split("«")[0])
        assert messages[count - 1]["reasoning_content"] in text.split("«")[1]


def test_settings_and_both_layouts_of_tools_give_the_same_ids(widegrad, tmp_path):
    tokenizer = toy_tokenizer(CHATML, (shipped_templates() / "qwen3.jinja").read_text())
    tokenizer.save_pretrained(tmp_path)
    quoted = dict(CALL, function=dict(CALL["function"], arguments=json.dumps(CALL["function"]["arguments"])))
    openai = RECORDS["tools"] | {"messages": [*chat("Weather?"), {"role": "assistant", "content": None, "tool_calls": [
        quoted]}, *RECORDS["tools"]["messages"][2:]]}
    sharegpt = {"tools": json.dumps([TOOLS[0]["function"]]), "conversations": [
        {"from": "human", "value": "Weather?"}, {"from": "function_call", "value": json.dumps(CALL["function"])},
        {"from": "observation", "value": RESULT["content"]}, {"from": "gpt", "value": "It will rain."}]}
    expected = theirs(tokenizer, RECORDS["tools"], enable_thinking=False)["input_ids"]
    for record in (RECORDS["tools"], openai, sharegpt):
        (tmp_path / "a.json").write_text(json.dumps(record | {"chat_template_kwargs": {"enable_thinking": False}}))
        ids = json.loads(widegrad("tokenize", tmp_path / "a.json", "--tokenizer", tmp_path, "--json"))["ids"]
        assert ids[-len(expected):] == expected


def test_an_export_in_another_format_keeps_the_models_tools_and_settings(widegrad, hub_model, tmp_path):
    original = transformers.AutoTokenizer.from_pretrained(hub_model(INSTRUCT))
    original.chat_template = {"default": (shipped_templates() / "qwen3_v2.jinja").read_text() + "{# changed #}",
                              "rag": "{{ documents[0].text }}"}
    original.save_pretrained(tmp_path / "base")
    (tmp_path / "a.json").write_text(json.dumps(RECORDS["three rounds"]))
    widegrad("train", "--model", "llama-tiny", "--tokenizer", tmp_path / "base", "--chat-format", "chatml",
             "--data", tmp_path / "a.json", "--out", tmp_path / "run", "--steps", 1, "--batch", 1)
    widegrad("export", tmp_path / "run", "--out", tmp_path / "export")
    exported = transformers.AutoTokenizer.from_pretrained(tmp_path / "export")
    assert exported.apply_chat_template(chat("Hi", "Ho"), tokenize=False) == (
        "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\nHo<|im_end|>\n")
    for record, settings in [(RECORDS["tools"], {}),
                             ({"messages": chat("Hi")}, dict(enable_thinking=False, add_generation_prompt=True)),
                             ({"messages": chat("Hi")}, dict(chat_template="rag", documents=[{"text": "so"}]))]:
        assert theirs(exported, record, **settings) == theirs(original, record, **settings)
