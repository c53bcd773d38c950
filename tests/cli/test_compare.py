from html.parser import HTMLParser
from pathlib import Path

import pandas as pd
import pytest
import torch

import lightning_imbalance as li
from lightning_imbalance.cli.fit import FitCLI
from lightning_imbalance.reports.hard_examples import hard_examples
from lightning_imbalance.reports.saved_run import SavedRun
from tests import tiny
from tests.cli.test_commands import wandb_records


class Page(HTMLParser):
    def __init__(self, path="study/report.html"):
        super().__init__()
        self.tags, self.links, self.text = set(), set(), ""
        self.feed(Path(path).read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links |= {value for name, value in attributes if name.endswith(("href", "src"))}

    def handle_data(self, data):
        self.text += data


def stamps():
    return {path.parent: path.stat().st_mtime_ns for path in Path("study/runs").glob("*/seed-?/metrics.json")}


def test_a_comparison_with_awkward_class_names(command, tasks):
    names = {"billing": "<script>x</script>", "login": "=登录 $a$", "outage": "NA"}
    tiny.write_table("text.csv", [(text, names[label]) for text, label in tiny.tickets()])
    flags = f"{tasks['text']} --trainer.max_epochs 4 --model.learning_rate 1e-4"
    printed = command(f"compare --config text --methods logit-adjust uniform sabi --seeds 1 2 {flags}")
    table, page = pd.read_csv("study/results.csv"), Page()
    assert table["method"].tolist() == ["logit-adjust"] * 2 + ["uniform"] * 2 + ["sabi"] * 2
    assert f"{table['test/macro_f1'][4:].mean():.3f} ± {table['test/macro_f1'][4:].std():.3f}" in printed
    assert "leads on validation macro F1" in page.text and "Gini coefficient is 0.3" in page.text
    assert all(name in page.text for name in names.values()) and "'=" not in page.text
    assert "script" not in page.tags and all(link.startswith(("#", "data:")) for link in page.links)
    assert all(title in page.text for title in ("Each class", "Most confused", "sampling pressure", "Time and memory"))
    runs = {method: SavedRun(Path("study/runs", method, "seed-1")) for method in ("logit-adjust", "uniform", "sabi")}
    assert runs["sabi"].table("test_predictions")["id"].equals(runs["uniform"].table("test_predictions")["id"])
    adjusted, plain = (torch.load(runs[m].path / "best.ckpt")["state_dict"] for m in ("logit-adjust", "uniform"))
    assert [name for name in plain if not torch.equal(plain[name], adjusted[name])] == ["rule.offset"]
    assert li.load(runs["logit-adjust"].path / "best.ckpt").model.rule.offset.argmax() == 2


def test_methods_start_from_the_same_weights_in_the_layers_that_they_share(tasks):
    from tests.cli.test_recipes import prepared

    plain, *others = (
        prepared(f"--config image --config {m} {tasks['image']}").model
        for m in ("uniform", "wsfsa", "cbam", "ldam-drw")
    )
    for other in others:
        shared = dict(other.named_parameters())
        assert all(torch.equal(value, shared.get(name, value)) for name, value in plain.named_parameters())


def test_it_skips_what_is_done_unless_the_config_or_the_data_has_changed(command, tasks):
    line = f"compare --config image {tasks['image']} --seeds 1 --methods uniform"
    command(line)
    first = stamps()
    command(f"{line} sabi")
    assert "sabi: the tested checkpoint never left warm-up in seed-1" in Page().text
    assert first.items() < stamps().items()
    command(f"{line} --model.learning_rate 0.01")
    assert not first.items() <= (second := stamps()).items()
    assert Path("study/runs/uniform/seed-1.superseded-1/best.ckpt").exists()
    next(Path("pets/cat").iterdir()).write_bytes(next(Path("pets/dog").iterdir()).read_bytes())
    command(f"{line} --model.learning_rate 0.01")
    assert stamps() != second


def test_a_failed_run_is_reported_and_taken_up_again(command, tasks, monkeypatch):
    def fail_once(self, run):
        if run.epochs_done == 1:
            raise RuntimeError("out of <memory>")
        return {}

    line = f"compare --config image {tasks['image']} --seeds 1 --methods ws uniform"
    with monkeypatch.context() as patch:
        patch.setattr(li.WeightedSampling, "close_epoch", fail_once)
        with pytest.raises(SystemExit, match="1 of 2 runs failed"):
            command(line)
    assert "ws, seed-1 failed: RuntimeError('out of <memory>')" in Page().text
    assert pd.read_csv("study/results.csv")["test/accuracy"].notna().tolist() == [False, True]
    command(line)
    assert SavedRun(Path("study/runs/ws/seed-1")).epochs().index.tolist() == [0, 1]
    assert Path("study/runs/ws/seed-1/resumed-1").exists() and "failed" not in Page().text


def test_a_mistake_stops_it_before_any_run(command, tasks, monkeypatch):
    monkeypatch.setattr(FitCLI, "train", None)
    for flags, message in {"--methods uniform wsfsa": "'wsfsa' is for", "--data.path no.csv": "does not exist"}.items():
        with pytest.raises(SystemExit, match=message):
            command(f"compare --config text {tasks['text']} {flags}")
    assert not Path("study").exists()


def test_folds_of_two_classes_from_python_in_one_wandb_group(tasks):
    tiny.write_class_folders("two", (20, 10))
    options = {"data.path": Path("two"), "model.backbone": "small", "model.image_size": 8, "trainer.max_epochs": 1}
    table = li.compare(["image", "wandb"], ["uniform"], folds=2, options=options)
    assert table["replicate"].tolist() == ["fold-0-seed-40", "fold-1-seed-40"]
    assert "ROC and precision-recall" in Page().text and "Folds share training data" in Page().text
    logs = Path("study").glob("runs/*/*/wandb/offline-run-*/*.wandb")
    assert [next(r.run.run_group for r in wandb_records(log) if r.HasField("run")) for log in logs] == ["study"] * 2


def test_active_learning_on_a_tagger(command, tasks):
    command(f"compare --config tagging {tasks['tagging']} --seeds 1 --methods random ddsud+ws --trainer.max_epochs 1")
    assert all(text in Page().text for text in ("labelled tokens", "Rare classes found", "Failed rounds", "ddsud+ws"))


def test_hard_examples():
    history = torch.tensor([[0, 0, 0], [1, 1, 1], [0, 1, 0], [-1, 1, 0], [-1, -1, 1]]).T
    rows = pd.DataFrame({"id": list("vwxyz"), "input": "", "label": "a"})
    table = hard_examples(rows, history, torch.zeros(5), ["a", "b"])
    assert table[["id", "kind", "predictions"]].to_numpy().tolist() == [
        ["x", "flips", "a → b → a"],
        ["y", "flips", "b → a"],
        ["w", "always wrong", "b → b → b"],
    ]


def test_a_flag_reaches_each_methods_callback(command, tasks):
    command(f"compare --trainer.callbacks.budget 0.1 --config image {tasks['image']} --methods random ddsud --seeds 1")
    assert [len(pd.read_csv(path)) for path in Path("study/runs").glob("*/*/rounds.csv")] == [2, 2]
    with pytest.raises(SystemExit, match="budget"):
        command(f"compare --config image {tasks['image']} --trainer.callbacks.budget=0.1 --methods uniform")
