"""Multiple-choice `eval`, beside lm-evaluation-harness itself."""

import json
import random

import lm_eval
import pandas
import pytest
from lm_eval.api.task import ConfigurableTask
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks.hellaswag.utils import process_docs
from test_records import tiny_llama

ENDINGS = ["pours the tea into a cup.", "[substeps] Wait until it cools.  Then drink it.", "flies to Reykjavík.",
           " waves [step] at the camera ", "sits.", "stirs it with a spoon [title] Serve it hot."]


def hellaswag_records(count):
    rng = random.Random(0)
    starts = ["A man boils water in a kettle.", "[header] How to make tea [title] Boil water. [step] Use a pot."]
    return [dict(activity_label=rng.choice(["Making tea", "Food"]), ctx_a=rng.choice(starts),
                 ctx_b=rng.choice(["", "he", "the MAN from Paris", "émile"]), endings=rng.sample(ENDINGS, 4),
                 label=rng.randrange(4)) for _ in range(count)]


def plain_records(count):
    rng = random.Random(1)
    prompts = ["The capital of Italy is", "The capital of Peru is ", "Q: Name a capital.\nA:\n", ""]
    return [dict(prompt=rng.choice(prompts), choices=rng.sample(["Rome", "Lima, I think", "東京", "Paris."], 3),
                 answer=rng.randrange(3)) for _ in range(count)]


def harness(folder, path, max_length):
    """Its two accuracies, and the summed loss of the right choices."""
    config = dict(task="own", dataset_path="json", test_split="test", output_type="multiple_choice",
                  dataset_kwargs=dict(data_files=dict(test=str(path)), cache_dir=str(path.parent / "cache")),
                  metric_list=[dict(metric=name, aggregation="mean", higher_is_better=True)
                               for name in ("acc", "acc_norm")])
    if path.stem == "hellaswag":
        config.update(process_docs=process_docs, doc_to_text="{{query}}", doc_to_target="{{label}}")
    else:
        config.update(doc_to_text="prompt", doc_to_target="answer")
    model = HFLM(str(folder), dtype="float32", device="cpu", batch_size=8, max_length=max_length)
    task = ConfigurableTask(config=dict(config, doc_to_choice="choices"))
    output = lm_eval.evaluate(model, {"own": task}, bootstrap_iters=0)
    loss = -sum(sample["filtered_resps"][int(sample["target"])][0] for sample in output["samples"]["own"])
    return output["results"]["own"]["acc,none"], output["results"]["own"]["acc_norm,none"], loss


@pytest.mark.parametrize("kind", ["hellaswag", "plain"])
@pytest.mark.parametrize("model, count, seq_len", [("gpt2", 12, None), ("llama", 100, None), ("llama", 100, 48)])
def test_scores_as_the_harness_does(widegrad, hub_model, tmp_path, monkeypatch, kind, model, count, seq_len):
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    if model == "gpt2":
        folder = hub_model("openai-community/gpt2")
    else:
        folder = tiny_llama(tmp_path / "model", "bytes")
        settings = dict(tokenizer_class="PreTrainedTokenizerFast", bos_token="<s>", eos_token="</s>")
        (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    table = pandas.DataFrame(hellaswag_records(count) if kind == "hellaswag" else plain_records(count))
    lines = tmp_path / f"{kind}.jsonl"
    table.to_json(lines, orient="records", lines=True)
    accuracy, accuracy_norm, loss = harness(folder, lines, seq_len)

    # Hugging Face's Parquet has the label as a string.
    parquet = tmp_path / "questions.parquet"
    (table.astype(dict(label=str)) if kind == "hellaswag" else table).to_parquet(parquet)
    for path, ranks in [(lines, 1), (parquet, 2)]:
        flags = ["--ranks", ranks] + (["--seq-len", seq_len] if seq_len else [])
        ours = json.loads(widegrad("eval", "--model", folder, "--data", path, "--json", *flags))
        assert (ours["accuracy"], ours["accuracy_norm"]) == pytest.approx((accuracy, accuracy_norm), abs=1e-9)
        assert ours["loss"] * ours["tokens"] == pytest.approx(loss, rel=1e-5)
