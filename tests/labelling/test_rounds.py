"""Query, stop, label, go on."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest

import lightning_imbalance as li
from lightning_imbalance.labelling.project import Project
from tests import tiny
from tests.labelling import people

SIZES = "--trainer.callbacks.initial 10 --trainer.callbacks.step 8"
CLASSES = {"text": "[billing,login,outage]", "tagging": "[PER,LOC,ORG]"}


def pool_command(task, flags, budget=40):
    Path("pool.txt").write_text("\n".join(people.TOPICS if task == "text" else people.SPANS))
    own = f"--data.path pool.txt --data.classes {CLASSES[task]} --data.val_fraction 0.2"
    return f"fit --config {task}-pool --config ddsud {flags[task]} {own} {SIZES} --trainer.callbacks.budget {budget}"


def answer(task, number):
    if task == "text":
        people.fill_in_sheet(f"labels/round-{number}.csv")
    else:
        people.export_from_label_studio(f"labels/round-{number}.json")


def questions(split="train"):
    return [(q["round"], q["input"]) for q in Project("labels").asked().values() if q["split"] == split]


def simulated_picks(task, flags, command):
    """Run the usual loop on the same pool, with the same validation and test items, all labelled beforehand."""
    truth, held_out = people.TOPICS if task == "text" else people.SPANS, {}
    Path("simulated").mkdir()
    for split in ("val", "test", "train"):
        texts = (
            [text for text in truth if text not in held_out]
            if split == "train"
            else dict(map(reversed, questions(split)))
        )
        held_out |= dict.fromkeys(texts)
        if task == "text":
            tiny.write_table(f"simulated/{split}.csv", [(text, truth[text]) for text in truth if text in texts])
        else:
            tiny.write_conll(
                f"simulated/{split}.conll", [s for s in tiny.sentences() if people.text_and_spans(s)[0] in texts]
            )
    own = "--data.path simulated --trainer.default_root_dir simulation --trainer.callbacks.budget 26"
    command(f"fit --config {task} --config ddsud {flags[task]} {SIZES} {own}")
    [picks] = map(pd.read_csv, Path("simulation").glob("*/picks.csv"))
    return [(number, texts[row]) for number, row in zip(picks["round"], picks["row"], strict=True)]


def test_frugal_asks_people_for_whole_sentences_and_trains_on_its_own_labels_last(tasks, command):
    line = pool_command("tagging", tasks).replace("ddsud", "frugal") + " --trainer.callbacks.min_steps 0"
    command(line)
    answer("tagging", 0)
    command(line)
    assert [number for number, _ in questions()] == [0] * 10 + [1] * 8
    for number in (1, 2):
        answer("tagging", number)
        command(line)
    reports = Project("labels").reports()
    assert [report["labelled_examples"] for report in reports] == [10, 18, 26, 26]
    assert ["model_labelled_tokens" in report for report in reports] == [False, False, False, True]
    assert len(questions()) == 26 and not Project("labels").with_status("pending")
    command(line + " --trainer.callbacks.budget 60")
    assert questions()[-1][0] == 3


@pytest.mark.parametrize("task", CLASSES)
def test_three_rounds_in_separate_processes_pick_as_the_simulation_does(task, tasks, command, said):
    line, outputs = pool_command(task, tasks), []
    for number in range(4):
        if number == 1:  # so that the next round, too, is in another process than the one before
            outputs.append(tiny.finish(tiny.run_python("-m", "lightning_imbalance", *line.split())))
        else:
            outputs.append(command(line) + said())
        shutil.rmtree("runs")  # the checkpoints are not needed
        if number < 3:
            assert f"round-{number}." in outputs[-1] and "run the same command again" in outputs[-1]
            answer(task, number)
    assert "6 for validation, 8 for test, a seed set of 10, and 16 for queries" in outputs[0]
    assert "Nothing more is being asked" in outputs[-1] and len(Project("labels").labels()) == 40
    assert questions() == simulated_picks(task, tasks, command)
    status = command("labels status")
    assert "40 items asked about of a budget of 40" in status and "Learning curve" in status
    assert "26 train" in command("labels export --output labelled")
    command(f"fit --config {task} {tasks[task]} --data.path labelled")
    assert list(Path("runs").glob("*/metrics.json"))


def test_two_ranks_take_in_answers_and_ask_once(tasks, command):
    command(line := pool_command("text", tasks))
    answer("text", 0)
    tiny.finish(tiny.run_python("-m", "lightning_imbalance", *line.split(), "--trainer.devices", 2))
    assert [number for number, _ in questions()] == [0] * 10 + [1] * 8
    assert len(list(Project("labels").ledger.of_kind("answer"))) == 24
    assert pd.read_csv("labels/round-1.csv")["suggestion"].isin(tiny.TOPICS).all()


def test_a_changed_pool_and_partial_answers_lose_and_double_nothing(tasks, command, said):
    command(line := pool_command("text", tasks, budget=0.375))
    untouched = Path("labels/ledger.jsonl").read_bytes()
    command(line)
    assert Path("labels/ledger.jsonl").read_bytes() == untouched and "24 item(s) wait" in said()
    people.fill_in_sheet("labels/round-0.csv", first=20)
    first = Path("labels/round-0.csv").read_bytes()
    shutil.copy("labels/round-0.csv", "labels/answers/copy.csv")
    texts = [text for text in people.TOPICS if text != questions()[0][1]]
    Path("pool.txt").write_text(
        "\n".join([*(f"help {n}" for n in range(300)), *reversed(texts), *map(str.upper, texts)])
    )
    command(line)
    project = Project("labels")
    assert len(project.labels()) == len(list(project.ledger.of_kind("answer"))) == 20
    assert project.reports()[0]["labelled_examples"] == 6 and Path("labels/round-0.csv").read_bytes() == first
    assert len(pd.read_csv("labels/round-1.csv")) == 4 + 8
    for number in (1, 2):
        people.fill_in_sheet(f"labels/round-{number}.csv", lambda text: people.TOPICS.get(text, "other"))
        command(line)
    assert len(Project("labels").asked()) == len(Project("labels").labels()) == 40  # the share is of the first pool
    assert Path("labels/ledger.jsonl").read_bytes().startswith(untouched)
    newest = max(Path("runs").glob("*/best.ckpt"), key=lambda path: path.stat().st_mtime)
    assert li.load(newest).model.class_names == ["billing", "login", "other", "outage"]
    command(f"test --ckpt_path {newest} --output scores.json")
    assert "test/macro_f1" in json.loads(Path("scores.json").read_text())


def test_a_callable_labels_images_within_one_fit():
    asked = []

    def expert(items):
        asked.extend(items)
        return [None if len(asked) > 20 and item is items[0] else Path(item.input).parent.name for item in items]

    data = li.ImagePoolDataModule(tiny.write_class_folders("pets"), ["cat", "dog", "owl"], batch_size=4)
    model = li.ImageClassifier(data.class_names, "small", image_size=16)
    tiny.trainer(loop := li.DDSUD(initial=8, step=5, budget=25, source=expert), max_epochs=2).fit(model, data)
    assert len({item.id for item in asked}) == len(asked) == 25 and asked[-1].suggestion in data.class_names
    assert [report["labelled_examples"] for report in loop.rounds] == [8, 13, 17, 20]  # one was skipped
    assert (
        dict(zip(data.class_names, model.class_counts.tolist(), strict=True))
        == {"cat": 0, "dog": 0, "owl": 0} | data.train_counts()
    )
    assert {event["by"] for event in Project("labels").ledger.of_kind("answer")} == {"expert"}


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("[billing,login,outage]", "[billing]", "List what people may choose from"),
        ("budget 40", "budget 1", "leaves none for training"),
        ("step 8", "step 8 --trainer.callbacks.unit tokens", "budget must be in examples"),
    ],
)
def test_refusals(tasks, command, old, new, message):
    with pytest.raises(SystemExit, match=message):
        command(pool_command("text", tasks).replace(old, new))


def test_a_pool_is_never_trained_on_without_a_loop(encoder):
    data = li.TextPoolDataModule(tiny.write_table("a.csv", tiny.tickets()), ["a", "b"])
    with pytest.raises(li.ImbalanceError, match="needs an ActiveLearningLoop"):
        tiny.trainer(max_epochs=1).fit(li.TextClassifier(data.class_names, encoder), data)


@pytest.mark.parametrize("task", CLASSES)
def test_labelled_files_take_the_place_of_held_out_questions(task, tasks, command):
    own = (
        tiny.write_table("own.csv", tiny.tickets()[:20])
        if task == "text"
        else tiny.write_conll("own.conll", tiny.sentences()[:20])
    )
    line = f"{pool_command(task, tasks)} --data.val_path {own} --data.test_fraction 0"
    command(line)
    answer(task, 0)
    command(line)
    assert len(questions()) == len(Project("labels").asked()) == 18 and len(Project("labels").reports()) == 1
    assert not {text for _, text in questions()} & set(list(people.TOPICS if task == "text" else people.SPANS)[:20])


def test_it_says_why_nothing_trains_when_only_the_held_out_items_are_answered(tasks, command, said):
    command(line := pool_command("text", tasks))
    people.fill_in_sheet("labels/round-0.csv", first=12)
    command(line)
    assert "none of the 10 training items has a label. The answers so far are for validation and test" in said()
