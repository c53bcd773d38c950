"""The loop on our own tagger and classifiers."""

import pandas as pd
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback

import lightning_imbalance as li
from lightning_imbalance.active import STRATEGIES, Frugal
from tests import tiny
from tests.sampling.resuming import plain

SIZES = {"initial": 0.2, "step": 0.15, "budget": 0.5}


def tag(encoder, *callbacks, tagged=None, ckpt_path=None, **options):
    torch.manual_seed(0)
    given = {
        f"{split}_path": tiny.write_conll(split, tiny.sentences(15, seed)) for seed, split in ((1, "val"), (2, "test"))
    }
    data = li.TaggingDataModule(tiny.write_conll("train", tagged or tiny.sentences(80)), batch_size=8, **given)
    model = li.SequenceTagger(data.class_names, encoder, layers=1, learning_rate=5e-3, **options)
    (trainer := tiny.trainer(*callbacks, max_epochs=2, num_sanity_val_steps=0)).fit(model, data, ckpt_path=ckpt_path)
    return trainer


@pytest.mark.parametrize(
    "strategy", sorted(STRATEGIES.keys() - {"entropy", "easal", "frugal", "badge", "k-centre", "random-on-features"})
)
def test_each_round_reports_its_cost_and_spans(encoder, strategy):
    trainer = tag(encoder, loop := li.ActiveLearningLoop(strategy, **SIZES))
    table, chosen = pd.read_csv("rounds.csv"), [tiny.sentences(80)[example] for example in loop.picks[:, 1]]
    assert table["labelled_examples"].tolist() == [16, 28, 40]
    last = table.iloc[-1]
    assert last["labelled_tokens"] == sum(map(len, chosen))
    assert last["labelled/LOC"] == sum(tag == "B-LOC" for sentence in chosen for _, tag in sentence)
    [tested] = trainer.test(trainer.lightning_module, trainer.datamodule, verbose=False)
    assert last["test/span_f1"] == pytest.approx(tested["test/span_f1"], abs=1e-5)


def test_one_encoder_pass_over_the_pool_a_round(encoder):
    scored = []

    def count(_, args, hidden):
        scored.append(
            len(hidden)
            * (trainer.training and not torch.is_grad_enabled() and "labels" in args[0] and not args[0]["labels"].any())
        )

    def listen(own_trainer, model):
        nonlocal trainer
        trainer = own_trainer
        model.encoder.register_forward_hook(count)

    trainer = None
    tag(encoder, li.DDSUD(**SIZES), LambdaCallback(on_fit_start=listen))
    assert sum(scored) == 2 * 80  # each sentence once a query, and with its labels blanked


@pytest.mark.parametrize("strategy", ["easal", Frugal(overhead=0.1)], ids=["easal", "frugal"])
@pytest.mark.parametrize("head", ["crf", "softmax"])
def test_only_spans_are_labelled_within_a_token_budget(encoder, head, strategy):
    known = {}

    def count(trainer, _, batch, __):
        known[trainer.current_epoch] = known.get(trainer.current_epoch, 0) + int((batch["labels"] >= 0).sum())

    loop = li.ActiveLearningLoop(strategy, initial=60, step=50, budget=160)
    tag(encoder, loop, LambdaCallback(on_train_batch_start=count), head=head)
    spent = [report["labelled_tokens"] for report in loop.rounds]
    assert [known[epoch] for epoch in (0, 2, 4)] == spent
    assert all(limit - 14 < tokens <= limit for tokens, limit in zip(spent, (60, 110, 160), strict=True))
    lengths = torch.tensor([len(sentence) for sentence in tiny.sentences(80)])[loop.picks[:, 1]]
    whole = loop.picks[:, 3] - loop.picks[:, 2] == lengths
    assert whole[loop.picks[:, 0] == 0].all() and not whole.all()


@pytest.mark.parametrize(("strategy", "self_training"), [("ddsud", 0), ("easal", 0), ("frugal", 0), ("frugal", 2)])
def test_scrambling_the_tags_never_asked_for_changes_nothing(encoder, strategy, self_training):
    def run(tagged):
        loop = li.ActiveLearningLoop(strategy, **SIZES, self_training=self_training)
        trainer = tag(encoder, loop, li.ActiveBias(warmup_epochs=1, source="refresh"), tagged=tagged)
        return loop.picks.tolist(), plain(trainer.lightning_module.state_dict())

    tagged = tiny.sentences(80)
    picks, weights = run(tagged)
    # The word before a span keeps its tag too, or reading the file would respell the span's first tag.
    asked = {example: range(start - 2, end) for _, example, start, end in picks}
    scrambled = [
        [(word, tag if place in asked.get(example, ()) else "B-ORG") for place, (word, tag) in enumerate(sentence)]
        for example, sentence in enumerate(tagged)
    ]
    assert run(scrambled) == (picks, weights)


def test_a_text_classifier_with_a_token_budget(encoder):
    data = li.TextDataModule(tiny.write_table("a.csv", tiny.tickets()), batch_size=8)
    loop, model = li.ActiveLearningLoop("margin", 100, 100, 300, "tokens"), li.TextClassifier(data.class_names, encoder)
    tiny.trainer(loop, max_epochs=1).fit(model, data)
    dataset, picked = data.dataset("train"), loop.picks[:, 1]
    assert 280 < loop.rounds[-1]["labelled_tokens"] == dataset.token_counts[picked].sum() <= 300
    assert model.class_counts.tolist() == dataset.labels[picked].bincount(minlength=3).tolist()


def test_an_image_classifier_whose_seed_set_lacks_classes(said):
    data = li.ImageDataModule(tiny.write_npz("a.npz"), batch_size=8)
    model = li.ImageClassifier(data.class_names, "small", image_size=16, attention="fsa", logit_adjustment=1.0)
    tiny.trainer(loop := li.DDSUD(initial=1, step=20, budget=41), max_epochs=1).fit(model, data)
    assert "Nothing is labelled yet for" in said() and model.class_counts.sum() == 41
    assert all(0 < report["val/loss"] < 9 for report in loop.rounds)
