import json
from pathlib import Path

import pandas as pd
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from torch.nn import functional as F

import lightning_imbalance as li
from lightning_imbalance.active.light_head import LightHead
from lightning_imbalance.core.seeding import seeded_generator
from lightning_imbalance.functional import selection
from lightning_imbalance.labelling.project import Project
from tests import tiny
from tests.label_sets.toys import write_tickets
from tests.labelling import people
from tests.sampling.resuming import plain, savers
from tests.sampling.toys import fit


def test_the_covering_batch_is_the_greedy_one():
    points, worth = F.normalize(torch.randn(60, 4)), torch.rand(55)
    kernel, chosen = ((points[5:] @ points.T - 1) / 0.3).exp(), list(range(5))
    for _ in range(8):
        chosen.append(max(range(5, 60), key=lambda new: worth @ kernel[:, [*chosen, new]].amax(1)))
    assert (selection.covering_batch(points[5:], points[:5], worth, 8, seeded_generator()) + 5).tolist() == chosen[5:]


def test_a_sample_of_a_large_pool_still_covers_every_cluster():
    clusters = torch.multinomial(torch.logspace(0, -2, 10), 20_000, replacement=True)
    points = F.normalize(torch.eye(10)[clusters] + 0.02 * torch.randn(20_000, 10))
    picks = selection.covering_batch(points, points[:0], torch.ones(20_000), 20, seeded_generator())
    assert len(picks.unique()) == 20 and len(clusters[picks].unique()) == 10


def test_badge_is_k_means_seeding_on_the_whole_gradients():
    features, errors, generator = torch.randn(40, 5), torch.randn(40, 3), seeded_generator()
    gradients = (features[:, None] * errors[..., None]).flatten(1)
    picks = [int(gradients.norm(dim=1).argmax())]
    while len(picks) < 6:
        distances = (gradients[:, None] - gradients[picks]).square().sum(2).amin(1)
        picks.append(int(torch.multinomial(distances, 1, generator=generator)))
    assert selection.diverse_gradients(features, errors, 6, seeded_generator()).tolist() == picks


def test_the_light_head_is_a_balanced_logistic_regression():
    labels = torch.tensor([0] * 30 + [1] * 8 + [3] * 3)
    features = F.normalize(torch.randn(41, 4) + torch.eye(4)[labels])
    theirs = LogisticRegression(alpha=0.5, fit_intercept=False, class_weight="balanced", tol=1e-8).fit(features, labels)
    ours = LightHead.fit(features, labels, 4, penalty=0.5).probabilities(features)
    assert ours[:, [0, 1, 3]].numpy() == pytest.approx(theirs.predict_proba(features), abs=1e-3)


def simulate(encoder, loop, *extra, path=None, tuning="frozen", ckpt_path=None):
    torch.manual_seed(0)
    data = li.TextDataModule(path or tiny.write_table("text.csv", tiny.tickets()), batch_size=8)
    model = li.TextClassifier(data.class_names, encoder, tuning=tuning)
    (trainer := tiny.trainer(loop, *extra, max_epochs=2)).fit(model, data, ckpt_path=ckpt_path, weights_only=True)
    return trainer


@pytest.mark.parametrize("multi_label", [False, True])
@pytest.mark.parametrize("strategy", ["frugal", "badge", "k-centre"])
def test_the_rounds_train_nothing_and_a_frozen_model_gets_the_light_head(encoder, strategy, multi_label):
    loop = li.ActiveLearningLoop(strategy, budget=40)
    trainer = simulate(encoder, loop, path=write_tickets() if multi_label else None)
    assert [report["labelled_examples"] for report in loop.rounds] == [*range(4, 41, 4), 40]
    assert len(loop.picks[:, 1].unique()) == 40 and trainer.global_step == 5
    assert trainer.lightning_module.head.weight.cpu().equal(loop.head["weight"])


def test_no_hidden_label_moves_a_pick(encoder):
    simulate(encoder, first := li.ActiveLearningLoop("frugal", budget=30))
    data = li.TextDataModule("text.csv", batch_size=8)
    hidden = data.rows.index[data.rows["split"] == "train"].delete(first.picks[:, 1].numpy())
    data.rows.loc[hidden, "label"] = "outage"
    torch.manual_seed(0)
    second = li.ActiveLearningLoop("frugal", budget=30)
    tiny.trainer(second, max_epochs=1).fit(li.TextClassifier(data.class_names, encoder, tuning="frozen"), data)
    assert second.picks.equal(first.picks)


@pytest.mark.filterwarnings("ignore:Be aware", "ignore:Checkpoint directory", "ignore:The dirpath")
def test_a_full_model_trains_once_and_resumes(encoder):
    def run(*extra, **options):
        trainer = simulate(
            encoder, loop := li.ActiveLearningLoop("frugal", budget=30), *extra, tuning="full", **options
        )
        return trainer.global_step, loop.picks.tolist(), plain(dict(trainer.lightning_module.state_dict()))

    unbroken = run(*savers("saved"))
    assert unbroken[0] == 8 and run(ckpt_path="saved/step-0-1.ckpt") == unbroken


def test_a_hint_finds_its_class_at_once(encoder):
    rows = tiny.tickets((300, 100, 6))
    hints = {"outage": [text for text, topic in rows if topic == "outage"][:3]}
    loop = li.ActiveLearningLoop("k-centre", 4, 4, 4, hints=hints)
    simulate(encoder, loop, path=tiny.write_table("rare.csv", rows))
    assert loop.rounds[0]["labelled/outage"] >= 1
    with pytest.raises(li.ImbalanceError, match="`hints` has 'typo'"):
        simulate(encoder, li.ActiveLearningLoop("frugal", hints={"typo": []}))


def test_a_users_module_is_refused():
    with pytest.raises(li.ImbalanceError, match="needs a TextClassifier"):
        fit([li.ActiveLearningLoop("badge")])


def test_with_people_on_the_default_settings(tasks, command):
    Path("pool.txt").write_text("\n".join(people.TOPICS))
    own = "--data.path pool.txt --data.classes [billing,login,outage] --trainer.callbacks.budget 40"
    line = f"fit --config text-pool --config frugal {tasks['text']} {own}"
    for number in range(9):
        command(line)
        assert len(list(Path("runs").glob("*/*.ckpt"))) == (number > 3)
        people.fill_in_sheet(f"labels/round-{number}.csv")
        if number == 3:
            command(f"{line} --trainer.callbacks.train_now true")
            assert not Path("labels/round-4.csv").exists()
    command(line)
    asked = pd.DataFrame(Project("labels").asked().values())
    assert asked["split"].value_counts().to_dict() == {"train": 34, "test": 4, "val": 2}
    assert asked["confidence"][asked["round"] > 0].between(1 / 3, 1).all()
    [checkpoint] = Path("runs").glob("*/*.ckpt")
    notes = " ".join(json.loads(checkpoint.with_name("metrics.json").read_text())["notes"])
    assert "no random sample" in notes and "The test scores cannot judge" in notes
    status = command("labels status")
    assert "3 of the 3 known classes have been found" in status and "More labels" in status
