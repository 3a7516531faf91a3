"""`widegrad tokenize` gives exactly the ids of Hugging Face's tokenizers."""

import json
import random
import re
import sys

import numpy
import pytest
import transformers
from huggingface_hub import snapshot_download
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

LLAMA3_PATTERN = (r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}|"
                  r" ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+")
QWEN2_PATTERN = LLAMA3_PATTERN.replace(r"\p{N}{1,3}", r"\p{N}")
QWEN35_PATTERN = QWEN2_PATTERN.replace(r"\p{L}+", r"[\p{L}\p{M}]+").replace(r"[^\s\p{L}", r"[^\s\p{L}\p{M}")
LFM25_PATTERN = (r"'(?i:[sdmt]|ll|ve|re)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}|"
                 r" ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]|\s+(?!\S)|\s")


def pattern_by_case(ending, digits):
    lead, upper, lower = r"[^\r\n\p{L}\p{N}]?", r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
    return (f"{lead}{upper}*{lower}+{ending}|{lead}{upper}+{lower}*{ending}|{digits}|"
            r" ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+")


TEKKEN_PATTERN = pattern_by_case("", r"\p{N}")
O200K_PATTERN = pattern_by_case("(?i:'s|'t|'re|'ve|'m|'ll|'d)?", r"\p{N}{1,3}")

PROSE = """I'M sure they'll say it's DON'T, not don’t; we'Ve 1234567 reasons (3.14159, 1,000,000).
Das größte Schloß öffnet um 9½ Uhr. L'été, ça coûte 12 €. Tiếng Việt có dấu: Vie\u0323\u0302t, e\u0301, A\u030a, \u212b.
Съешь ещё этих булок. Καλημέρα κόσμε. مرحبا بالعالم ١٢٣٤. שָׁלוֹם עוֹלָם. नमस्ते दुनिया १२३, क़ \u0958. สวัสดีชาวโลก
今天天气很好。\r\n我们去公园吧！\n\n東京は２０２４年に晴れ。\nか\u3099 한국어 \u1112\u1161\u11ab \uac00\u11a7 Ⅻ ² ﬁ ſ 'ſ 'K
👩‍👩‍👧‍👦 🇯🇵 👍🏽 1️⃣ 🫠 \U00031350\U0002ebf0 a\u00a0b\u2003c\u3000d\u180ee\u200bf\u0085g\u2028h\x1ci\x04j\x7f
<|endoftext|> a<|endoftext|>b <|im_start|>user\nhi<|im_end|>\n<|endoftext <mask>  <pad>  caf\u00e9 noir cafe\u0301 noir
"""

FRAGMENTS = [*" \t\n\r'.,(-_<|>aAsStTmMdD019é中。ß٣²\u0301\u0323\u0338\u00a0\u0085\u180e\u3000\u1100\u1161\u11a8😀", "  ",
             "\r\n", "\n\n", "ll", "re", "VE", " the", "<|endoftext|>", "<mask>", "<pad>", "caf", " noir", "    ",
             *"/ǅʰÉſ▁"]


def random_texts(count, length, seed, fragments=FRAGMENTS):
    rng = random.Random(seed)
    return ["".join(rng.choices(fragments, k=rng.randint(length // 2, length))) for _ in range(count)]


def source_code(repository):
    return [path.read_text() for path in sorted(repository.glob("core/*.*")) + sorted(repository.glob("tests/peers/*.py"))]


def byte_level(**options):
    return pre_tokenizers.ByteLevel(**{"add_prefix_space": False, **options})


def split_on(pattern, inverted=False):
    split = pre_tokenizers.Split(Regex(pattern), "removed" if inverted else "isolated", invert=inverted)
    return pre_tokenizers.Sequence([split, byte_level(use_regex=False)])


# These families' own files are gated or large, so their pipelines get vocabularies trained here.
PIPELINES = {
    "llama3": lambda: (None, split_on(LLAMA3_PATTERN), {"ignore_merges": True}),
    "qwen2": lambda: (normalizers.NFC(), split_on(QWEN2_PATTERN), {}),
    "qwen3.5": lambda: (normalizers.NFC(), split_on(QWEN35_PATTERN), {}),
    "tekken": lambda: (None, split_on(TEKKEN_PATTERN), {"ignore_merges": True}),
    "o200k": lambda: (None, split_on(O200K_PATTERN, inverted=True), {}),
    "lfm2.5": lambda: (None, split_on(LFM25_PATTERN), {}),
    "prefix-space": lambda: (None, byte_level(add_prefix_space=True), {}),
    "digits": lambda: (None, pre_tokenizers.Sequence([pre_tokenizers.Digits(False), byte_level()]), {}),
}


# The ways in which SentencePiece-style BPE marks spaces: Llama 2's, Mistral's, Gemma's, and one that splits.
SPACE_MARKS = {
    "legacy": lambda: (normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]), None),
    "first": lambda: (None, pre_tokenizers.Metaspace(prepend_scheme="first", split=False)),
    "never": lambda: (normalizers.Replace(" ", "▁"), pre_tokenizers.Split(" ", "merged_with_previous")),
    "always": lambda: (None, pre_tokenizers.Metaspace(prepend_scheme="always", split=True)),
}


def sentencepiece(style, texts, size):
    """Rare characters are left to their bytes. Some merges span spaces."""
    tokenizer = Tokenizer(models.BPE(byte_fallback=True, fuse_unk=True, unk_token="<unk>"))
    tokenizer.normalizer, tokenizer.pre_tokenizer = SPACE_MARKS[style]()
    tokenizer.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    specials = ["<unk>", "<s>", "</s>", "<|endoftext|>"]
    tokenizer.train_from_iterator(texts, trainers.BpeTrainer(
        vocab_size=size, special_tokens=specials + [f"<0x{byte:02X}>" for byte in range(256)], limit_alphabet=120,
        max_token_length=8, show_progress=False))
    file = json.loads(tokenizer.to_str())
    file["added_tokens"] = file["added_tokens"][:len(specials)]
    return Tokenizer.from_str(json.dumps(file))


PUBLISHED = ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM3-3B",
             "ibm-granite/granite-4.0-350m"]


@pytest.fixture(scope="module", params=[*PUBLISHED, *PIPELINES, *SPACE_MARKS])
def folder(request, repository, tmp_path_factory):
    if request.param in SPACE_MARKS:
        lines = "".join(source_code(repository)).splitlines(keepends=True)
        tokenizer = sentencepiece(request.param, [PROSE] * 20 + lines + random_texts(500, 60, seed=0), 4000)
        tokenizer.add_special_tokens([AddedToken("<mask>", lstrip=True), AddedToken("<pad>", rstrip=True)])
        tokenizer.add_tokens([AddedToken("caf\u00e9 noir")])
        if request.param == "never":  # Gemma 3 adds runs of white space, and thousands of spare tokens
            runs = [unit * count for unit in "\n\t▁" for count in range(1 + (unit == "▁"), 32)]
            spare = [f"<unused{i}>" for i in range(6000)]
            tokenizer.add_tokens([AddedToken(text, normalized=False) for text in runs + spare])
        path = tmp_path_factory.mktemp(request.param)
        tokenizer.save(str(path / "tokenizer.json"))
        return path
    if request.param not in PIPELINES:
        return snapshot_download(request.param, allow_patterns=["tokenizer.json", "tokenizer_config.json"])
    normalizer, pre_tokenizer, options = PIPELINES[request.param]()
    tokenizer = Tokenizer(models.BPE(**options))
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizer, pre_tokenizer
    trainer = trainers.BpeTrainer(vocab_size=4000, initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
                                  special_tokens=["<|endoftext|>"], show_progress=False)
    tokenizer.train_from_iterator([PROSE] * 20 + source_code(repository) + random_texts(500, 60, seed=0), trainer)
    tokenizer.add_special_tokens([AddedToken("<mask>", lstrip=True), AddedToken("<pad>", rstrip=True)])
    tokenizer.add_tokens([AddedToken("caf\u00e9 noir"), AddedToken("<|endoftext")])
    path = tmp_path_factory.mktemp(request.param)
    tokenizer.save(str(path / "tokenizer.json"))
    return path


def require_same_ids(widegrad, folder, path, texts):
    reference = Tokenizer.from_file(f"{folder}/tokenizer.json")
    ours = json.loads(widegrad("tokenize", "--tokenizer", folder, path, "--json"))["ids"]
    at = 0
    for text, encoding in zip(texts, reference.encode_batch_fast(texts, add_special_tokens=False)):
        ids = encoding.ids
        same = ours[at:at + len(ids)] == ids
        assert same, f"the ids differ for {ascii(text[:200])}"
        at += len(ids)
    assert at == len(ours)


@pytest.fixture
def check_records(widegrad, tmp_path):
    def check(folder, texts):
        path = tmp_path / "records.jsonl"
        path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
        require_same_ids(widegrad, folder, path, texts)

    return check


def test_prose_code_and_random_strings(check_records, folder, repository):
    texts = [PROSE, *PROSE.splitlines(), *source_code(repository), *random_texts(20000, 12, seed=1)]
    check_records(folder, texts)


@pytest.mark.parametrize("spaces", [True, False], ids=["cut at spaces", "cut at line ends"])
def test_a_long_file_has_the_ids_of_one_piece(widegrad, folder, tmp_path, spaces):
    fragments = [fragment for fragment in FRAGMENTS if spaces or " " not in fragment]
    text = "".join(random_texts(300, 1000, seed=2, fragments=fragments))
    path = tmp_path / "long.txt"
    path.write_bytes(text.encode())
    require_same_ids(widegrad, folder, path, [text])


def test_long_runs(check_records, folder):
    units = ("a", "A", " ", "\n", " \n", "7", "!", "中", "\u0323\u0301")
    check_records(folder, [unit * 20000 for unit in units])


@pytest.mark.parametrize("step", ["pattern", "marks", "case", "digits", "nfc"])
def test_every_character(check_records, tmp_path, step):
    """This vocabulary joins a marker to any byte beside it, so the ids show how each character is classed."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    merges = [(marker, byte) for marker in "a1!" for byte in alphabet]
    merges += [(byte, "B") for byte in alphabet if byte not in "a1!"]
    vocab = {token: i for i, token in enumerate(alphabet + [left + right for left, right in merges])}
    tokenizer = Tokenizer(models.BPE(vocab, merges))
    tokenizer.pre_tokenizer = byte_level(use_regex=step == "pattern")
    if step == "digits":
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Digits(True), byte_level(use_regex=False)])
    if step in ("marks", "case"):
        tokenizer.pre_tokenizer = split_on(QWEN35_PATTERN if step == "marks" else TEKKEN_PATTERN)
    if step == "nfc":
        tokenizer.normalizer = normalizers.NFC()
    tokenizer.save(str(tmp_path / "tokenizer.json"))

    def probe(c):
        if step == "nfc":
            return f"a\u0345{c}\u0334 \uac00{c} \U00011935{c} {normalizers.NFD().normalize_str(c)} "
        if step == "case":
            return f"a{c}\nA{c}Bb\n!!{c}\n"
        return f"a{c}" if step == "digits" else f"a{c}\n1{c}\n!{c}\n!!{c}\n"

    # Unicode has no characters in planes 4 to 13.
    codes = [*range(1, 0xD800), *range(0xE000, 0x34000), *range(0xE0000, 0xE0200)]
    check_records(tmp_path, ["".join(probe(chr(code)) for code in codes[i:i + 8]) for i in range(0, len(codes), 8)])


# transformers needs an older release, so this one runs apart.
AS_VERSION_2 = """
import json, sys
sys.path.insert(0, sys.argv[1])
from tokenizers import Tokenizer
Tokenizer.from_file(sys.argv[2]).save(sys.argv[3])
tokenizer = Tokenizer.from_file(sys.argv[3]).compile()
texts = [json.loads(line)["text"] for line in open(sys.argv[4])]
print([i for text in texts for i in tokenizer.encode(text, add_special_tokens=False).ids])
"""


@pytest.fixture(scope="module")
def tokenizers_1(run, tmp_path_factory):
    path = tmp_path_factory.mktemp("tokenizers")
    run(sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", path, "tokenizers>=1,<2")
    return path


def test_version_2_and_its_export(widegrad, run, tokenizers_1, folder, tmp_path):
    old, new, path = tmp_path / "old.json", tmp_path / "new" / "tokenizer.json", tmp_path / "texts.jsonl"
    tokenizer = Tokenizer.from_file(f"{folder}/tokenizer.json")
    tokenizer.add_special_tokens(["<begin>"])
    begin = tokenizer.token_to_id("<begin>")
    tokenizer.post_processor = processors.TemplateProcessing("<begin> $A", special_tokens=[("<begin>", begin)])
    tokenizer.save(str(old))
    # The two releases of tokenizers disagree on an added token in the white space that <pad> swallows.
    texts = [text for text in [PROSE, *random_texts(2000, 12, seed=3)] if not re.search(r"<pad>\s*[\n\t]", text)]
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    new.parent.mkdir()
    theirs = json.loads(run(sys.executable, "-c", AS_VERSION_2, tokenizers_1, old, new, path))
    assert json.loads(new.read_text())["version"] == "2.0"
    assert json.loads(widegrad("tokenize", "--tokenizer", new, path, "--json"))["ids"] == theirs

    widegrad("train", "--data", path, "--tokenizer", new, "--out", tmp_path / "run", "--steps", 1, "--model", "tiny",
             "--seq-len", 16, "--batch", 1)
    widegrad("export", tmp_path / "run", "--out", tmp_path / "export")
    exported = transformers.AutoTokenizer.from_pretrained(tmp_path / "export")(texts).input_ids
    assert {ids[0] for ids in exported} == {begin}
    assert [i for ids in exported for i in ids[1:]] == theirs


def test_shard_has_end_of_text_between_documents(widegrad, tmp_path):
    folder = snapshot_download("openai-community/gpt2", allow_patterns=["tokenizer.json", "config.json"])
    (tmp_path / "two.jsonl").write_text('{"text": "Hello world"}\n{"text": "Hello"}\n')
    widegrad("tokenize", "--tokenizer", folder, tmp_path / "two.jsonl", "--out", tmp_path / "two.bin")
    assert numpy.fromfile(tmp_path / "two.bin", "<i4", 128).tolist() == [20240520, 1, 5] + [0] * 125
    assert (tmp_path / "two.bin").read_bytes()[512:520] == b"widegrad"
    assert numpy.fromfile(tmp_path / "two.bin", "<u2", offset=1024).tolist() == [15496, 995, 50256, 15496, 50256]
