import pytest
import torch
from seqeval.metrics import f1_score

import lightning_imbalance as li
from lightning_imbalance.callbacks.coordinator import run_of
from lightning_imbalance.core.targets import Targets
from lightning_imbalance.data.sentences import Sentences
from lightning_imbalance.functional.history import EMPTY
from tests import tiny
from tests.sampling.toys import METHODS

TAGS = ["O", "B-PER", "I-PER", "B-LOC", "I-LOC"]


@pytest.fixture
def data():
    return li.TaggingDataModule(tiny.write_conll("a.conll", tiny.sentences()), batch_size=8)


def batch_of(model, sentences):
    dataset = Sentences(sentences, None, TAGS, model.tokenizer, range(len(sentences)))
    return dataset.collate([dataset[index] for index in range(len(dataset))])


def test_each_word_is_read_at_its_first_piece(encoder):
    model = li.SequenceTagger(TAGS, encoder, max_length=12)
    long = ["we", "saw", "annes", "\u200b", "123", "[SEP]", "paris"] * 9
    batch = batch_of(model, [["bob"], long])
    pieces = model.tokenizer.convert_ids_to_tokens(batch["input_ids"].flatten()[batch["word_index"][batch["mask"]]])
    assert pieces == ["bob", *["we", "saw", "ann", "[UNK]", "1", "[UNK]", "paris"] * 9]
    assert batch["input_ids"].shape[1] <= 12 and model(batch).shape == (2, 63, 5)


def test_emissions_are_the_encoders_whatever_the_batch(encoder):
    model, words = li.SequenceTagger(TAGS, encoder).eval(), ["we", "saw", "annes", "in", "paris"]
    inputs = model.tokenizer(words, is_split_into_words=True, return_tensors="pt")
    hidden = model.encoder.model(**inputs).last_hidden_state[0]
    scores = model.score_batch(model.encoder.prepare(batch_of(model, [["bob"] * 20, words, ["lee"]])))
    torch.testing.assert_close(scores.logits[1, :5], model.head(hidden[[1, 2, 3, 5, 6]]))
    torch.testing.assert_close(scores.embedding[1], hidden[0], atol=1e-5, rtol=0)


@pytest.mark.parametrize("head", ["crf", "tuned-crf", "softmax"])
def test_it_learns_and_scores_like_seqeval(encoder, data, head):
    model = li.SequenceTagger(
        data.class_names, encoder, layers=1, head=head, learning_rate=5e-3, head_learning_rate=2e-2
    )
    trainer = tiny.trainer(max_epochs=2)
    trainer.fit(model, data)
    [scores], loader = trainer.test(model, data, verbose=False), data.test_dataloader()
    found = [row for batch in trainer.predict(model, loader) for row in batch["tags"]]
    gold = [row for batch in loader for row in batch["labels"]]
    gold, found = ([[data.class_names[tag] for tag in row if tag >= 0] for row in rows] for rows in (gold, found))
    assert scores["test/span_f1"] == pytest.approx(f1_score(gold, found)) and scores["test/span_f1"] > 0.7


def test_a_sentences_class_is_its_rarest_span_type():
    sentences = [[1, 2, 2, 0], [0, 0], [1, 3, 4, 4, 4], [1], [-100, 0]]
    examples = Targets(torch.arange(5), torch.tensor(sum(sentences, [])), torch.tensor([4, 2, 5, 1, 2]), TAGS)  # noqa: RUF017
    assert [examples.class_names[label] for label in examples.classes] == ["PER", "O", "LOC", "PER", "O"]
    assert examples.mean_per_example(torch.arange(14.0)).tolist() == [1.5, 4.5, 8, 11, 13]


@pytest.mark.parametrize("source", ["train", "refresh"])
@pytest.mark.parametrize("method", [name for name in METHODS if name != "rebalance"])
def test_sampling_callbacks_keep_a_history_for_each_word(encoder, data, method, source):
    class Notes(li.SequenceTagger):
        def training_step(self, batch, batch_idx):
            outputs = super().training_step(batch, batch_idx)
            plan = run_of(self.trainer).plan
            for example, logits, mask in zip(
                plan.order[plan.sharding.batch(batch_idx)], outputs["logits"], batch["mask"], strict=True
            ):
                latest[int(example)] = logits[mask].argmax(1).tolist()
            return outputs

    latest, model = {}, Notes(data.class_names, encoder, layers=1)
    trainer = tiny.trainer(*METHODS[method](source=source), max_epochs=3)
    trainer.fit(model, data)
    run = run_of(trainer)
    assert run.plan.probabilities.shape == (len(data.dataset("train")),)
    if method != "ws":
        newest = run.parts["history"].predictions[-1].split(run.plan.examples.lengths.tolist())
        assert all(EMPTY not in words for words in newest)
        assert source == "refresh" or {example: words.tolist() for example, words in enumerate(newest)} == latest


def test_only_a_fits_validation_tunes_the_crf_and_a_checkpoint_keeps_its_setting(encoder, data):
    model = li.SequenceTagger(data.class_names, encoder, layers=1, head="tuned-crf", head_learning_rate=2e-2)
    trainer, untuned = tiny.trainer(max_epochs=1), float(model.decoder.threshold)
    trainer.fit(model, data)
    assert float(model.decoder.threshold) != untuned
    model.decoder.threshold.fill_(0.77)
    trainer.validate(model, data, verbose=False)
    trainer.test(model, data, verbose=False)
    trainer.save_checkpoint("a.ckpt", weights_only=True)
    assert float(li.SequenceTagger.load_from_checkpoint("a.ckpt").decoder.threshold) == pytest.approx(0.77)
