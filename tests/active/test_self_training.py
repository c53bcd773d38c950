"""The last round, in which the model labels what nobody was asked about."""

import pandas as pd
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint

import lightning_imbalance as li
from lightning_imbalance.active import Frugal, self_training
from lightning_imbalance.callbacks.coordinator import run_of
from lightning_imbalance.core.protocols import BatchScores
from tests import tiny
from tests.active.test_tasks import SIZES, tag
from tests.functional.test_crf import BIO, BIOES, all_paths, random_crf
from tests.sampling.resuming import plain, savers


@pytest.mark.parametrize("names", [BIO, BIOES])
@pytest.mark.parametrize("seed", range(5))
def test_sure_tags_against_enumeration(names, seed):
    torch.manual_seed(seed)
    crf, emissions = random_crf(names=names), 3 * torch.randn(3, 5, 5)
    mask, known, expected = torch.arange(5) < torch.tensor([[5], [3], [4]]), [], []
    for row, real in enumerate(mask):
        paths, log_probabilities = all_paths(crf, emissions[row, real].double(), names)
        told = paths[torch.randint(len(paths), ())].where(torch.rand(paths.shape[1]) < 0.3, -100)
        agrees = ((paths == told) | (told == -100)).all(1)
        weighted = torch.nn.functional.one_hot(paths[agrees], 5) * log_probabilities[agrees].softmax(0)[:, None, None]
        confidence, tags = weighted.sum(0).max(1)
        known.append(told)
        expected.append(tags.where(confidence > 0.8, -100))
    found = self_training.sure_tags(BatchScores(emissions, None, mask, crf), torch.cat(known))
    assert torch.equal(found, torch.cat(expected))


@pytest.mark.parametrize("head", ["crf", "tuned-crf", "softmax"])
def test_the_last_round_asks_for_nothing_and_keeps_the_given_labels(encoder, head):
    loop = li.ActiveLearningLoop("frugal", **SIZES, min_steps=20, self_training=3)
    trainer = tag(encoder, loop, head=head, head_learning_rate=2e-2)
    before, last = pd.read_csv("rounds.csv").iloc[-2:].to_dict("records")
    assert (before["epochs"], last["epochs"]) == (2, 3) and loop.picks[:, 0].max() == before["round"]
    assert all(before[name] == last[name] for name in last if name.startswith("labelled"))
    plan = run_of(trainer).plan
    assert (plan.examples.labels >= 0).sum() == last["labelled_tokens"] + last["model_labelled_tokens"]
    assert last["model_labelled_tokens"] > 100 and last["test/span_f1"] > 0.5
    for _, example, start, end in loop.picks:
        trained = plan.examples.select((plan.examples.rows == example).nonzero()[0])
        assert torch.equal(trained.labels[start:end], plan.available.select(example[None]).labels[start:end])


def test_hidden_tags_stay_hidden_when_the_model_is_sure_of_every_word(encoder, monkeypatch):
    monkeypatch.setattr(self_training, "_CONFIDENCE", 0.0)
    loop, seen = li.ActiveLearningLoop("random", 10, 10, 10, self_training=1), []

    def note(trainer, module, batch, index):
        seen.extend(batch["labels"][batch["mask"]].tolist() if loop.guesses else ())

    trainer = tag(encoder, loop, LambdaCallback(on_train_batch_start=note), head="softmax")
    guessed, true = loop.guesses["tags"].tolist(), run_of(trainer).plan.available.labels.tolist()
    assert min(guessed) >= 0 and sorted(seen) == sorted(guessed) != sorted(true)


def test_tokens_are_masked_in_the_last_round_only(encoder):
    loop, masked = li.ActiveLearningLoop("random", 40, 10, 40, self_training=2), {False: [], True: []}

    def listen(trainer, module):
        def note(layer, args):
            if layer.training:
                ordinary = args[0][args[0] >= module.tokenizer.mask_token_id]
                masked[bool(loop.guesses)] += (ordinary == module.tokenizer.mask_token_id).tolist()

        module.encoder.model.get_input_embeddings().register_forward_pre_hook(note)

    tag(encoder, loop, LambdaCallback(on_fit_start=listen))
    assert not any(masked[False]) and sum(masked[True]) / len(masked[True]) == pytest.approx(0.15, abs=0.04)


@pytest.mark.parametrize(("budget", "sentences"), [(3, [3, 27]), (80, [80])])
def test_the_pool_is_sampled_if_large_and_skipped_if_all_labelled(encoder, budget, sentences):
    sizes = []
    note = LambdaCallback(on_train_epoch_end=lambda trainer, _: sizes.append(len(run_of(trainer).plan.examples)))
    tag(encoder, li.ActiveLearningLoop("random", budget, 1, budget, self_training=2), note)
    assert sizes[::2] == sentences


@pytest.mark.filterwarnings("ignore:Be aware", "ignore:Checkpoint directory", "ignore:The dirpath")
def test_resuming_before_and_within_the_last_round(encoder, tmp_path):
    def run(*extra, **settings):
        loop = li.ActiveLearningLoop("frugal", 0.2, 0.2, 0.4, min_steps=8, self_training=2)
        trainer = tag(encoder, loop, *extra, tagged=tiny.sentences(30), head="tuned-crf", **settings)
        return plain(loop.guesses), plain(trainer.lightning_module.state_dict()), len(loop.rounds)

    unbroken = run(*savers(tmp_path / "saved"))
    for name in ("end-2", "end-3", "step-4-1", "end-4", "end-5"):
        assert run(ckpt_path=tmp_path / f"saved/{name}.ckpt") == unbroken, name


def test_frugal_asks_again_about_a_sentence_and_never_about_a_word(encoder):
    loop = li.ActiveLearningLoop(Frugal(overhead=0), 0.1, 0.15, 0.7)
    available = run_of(tag(encoder, loop, tagged=tiny.sentences(30))).plan.available
    words = [(example, word) for _, example, start, end in loop.picks.tolist() for word in range(start, end)]
    assert len(words) == len(set(words)) > len(available) and len(loop.picks[:, 1].unique()) < len(loop.picks)


def test_self_training_that_is_worse_on_validation_data_is_dropped(encoder):
    def spoil(trainer, module):
        if loop.guesses:
            module.head.bias.data[0] = 1e3

    loop = li.ActiveLearningLoop("random", 60, 10, 60, min_steps=30, self_training=1)
    saver = ModelCheckpoint("saved", monitor="val/span_f1", mode="max")
    trainer = tag(encoder, loop, saver, LambdaCallback(on_validation_start=spoil), head_learning_rate=2e-2)
    before, last = loop.rounds
    assert not last["kept"] and last["test/span_f1"] == before["test/span_f1"] > 0
    assert trainer.lightning_module.head.bias[0] < 10
    assert torch.load(saver.best_model_path)["state_dict"]["head.bias"][0] < 10
