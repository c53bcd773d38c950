from pathlib import Path

import pytest

import lightning_imbalance as li
from lightning_imbalance.cli import recipes
from lightning_imbalance.cli.fit import FitCLI
from lightning_imbalance.cli.run_folder import RunFolder

NAMES = {kind: [name for name, path in recipes.bundled().items() if path.parent.name == kind] for kind in recipes.KINDS}
IMAGES_ONLY = {"cbam", "fsa", "wsfsa", "wsfsa-bias"}
CLASSIFIERS_ONLY = {
    *(MULTI_LABEL_ONLY := {"asymmetric", "distribution-balanced"}),
    "badge",
    "k-centre",
    "random-on-features",
    "focal",
    "frozen",
    "lora",
    "auto",
    "balanced-softmax",
    "class-balanced",
    "ldam-drw",
    "logit-adjust",
    "rebalance",
    "rebalance-balanced",
}
TAGGING_ONLY = {"easal", "tuned-crf"}
REFUSED = {"text": IMAGES_ONLY | TAGGING_ONLY, "image": TAGGING_ONLY, "tagging": IMAGES_ONLY | CLASSIFIERS_ONLY}


def parse(line):
    return FitCLI(recipes.expand(line.split())[0]).config


def prepared(line):
    (cli := FitCLI(recipes.expand(line.split())[0])).prepare(RunFolder(Path("run")))
    return cli


@pytest.mark.parametrize("method", NAMES["methods"])
@pytest.mark.parametrize("task", REFUSED)
def test_every_task_and_method_trains_or_is_refused_clearly(command, tasks, task, method):
    line = f"fit --config {task} --config {method} {tasks[task]} --trainer.fast_dev_run true"
    if method in REFUSED[task]:
        with pytest.raises(SystemExit, match=f"The recipe '{method}' is for .*the task '{task}'"):
            command(line)
    elif method in MULTI_LABEL_ONLY:
        with pytest.raises(SystemExit, match="is for multi-label data"):
            command(line)
    else:
        (cli := prepared(line.removeprefix("fit"))).train()
        assert cli.trainer.callback_metrics[cli.config["monitor"]].isfinite()


@pytest.mark.parametrize("task", NAMES["tasks"])
def test_every_task_parses(task):
    config = parse(f"--config {task}")
    assert config["monitor"] in ("val/macro_f1", "val/balanced_accuracy", "val/span_f1")
    data = config["data.init_args"]
    assert data["path"] or data.get("dataset") or task.removesuffix("-pool") in ("text", "image", "tagging", "pan")


def test_a_method_may_come_before_its_task():
    config = parse("--data.batch_size 3 --config sabi --config digits")
    assert config["data.init_args.batch_size"] == 3 and len(config["trainer.callbacks"]) == 1


def test_the_papers_protocols():
    config = parse("--config googlenews-t --config recency-bias --config sabi-paper")
    [callback] = config["trainer.callbacks"]
    assert (callback["init_args.source"], callback["init_args.max_warmup_fraction"]) == ("refresh", None)
    assert (config["monitor"], config["patience"], config["model.init_args.learning_rate"]) == ("val/loss", 5, 1e-5)
    assert parse("--config dermamnist --config wsfsa --config wsfsa-paper")["trainer.max_epochs"] == 30
    config = parse("--config ctas --config ddsud --config ddsud-paper")
    assert config["model.init_args.layers"] is None and config["trainer.callbacks"][0]["init_args.budget"] == 0.5


def test_the_beit_protocol_builds_and_steps(tasks):
    line = "--config image --config sabi --config sabi-paper-beit --data.path pets --model.pretrained false"
    cli = prepared(line)
    assert cli.model.encoder.mean == (0.5, 0.5, 0.5) and cli.model(cli.model.blank_images(1)).shape == (1, 3)


def test_a_budget_of_one_point_zero_is_the_whole_pool():
    [callback] = parse("--config digits --config ddsud --trainer.callbacks.budget 1.0")["trainer.callbacks"]
    assert repr(callback["init_args.budget"]) == "1.0"


def test_a_printed_recipe_works_as_a_file(command):
    assert all(name in command("recipes") for name in recipes.bundled())
    Path("mine.yaml").write_text(command("recipes wsfsa"))
    assert recipes.expand(["--config", "mine.yaml"])[0] == recipes.expand(["--config", "wsfsa"])[0]
    Path("loop.yaml").write_text("extends: loop.yaml")
    with pytest.raises(li.ImbalanceError, match="extends itself"):
        parse("--config loop.yaml")
