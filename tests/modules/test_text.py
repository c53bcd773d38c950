import shutil

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from lightning_imbalance import SABI, ImbalanceError, TextClassifier, TextDataModule
from lightning_imbalance.functional.packing import pack
from lightning_imbalance.nn.text_encoder import PACKABLE, TextEncoder
from tests import tiny


def random_batch(seed=0):
    torch.manual_seed(seed)
    lengths = torch.randint(1, 20, (int(torch.randint(2, 30, ())),))
    lengths[0] = 21
    mask = torch.arange(21) < lengths[:, None]
    return {"input_ids": torch.randint(5, 30, mask.shape).where(mask, 1), "attention_mask": mask.long()}


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("model_type", PACKABLE)
def test_packing_changes_neither_outputs_nor_gradients(model_type, attention, tmp_path):
    encoder, batch = TextEncoder(tiny.save_encoder(tmp_path, model_type)).eval(), random_batch()
    encoder.model.set_attn_implementation(attention)
    packed = encoder.prepare(batch)
    assert packed["packed_ids"].numel() < 0.7 * batch["input_ids"].numel()
    outputs = [encoder(form)[batch["attention_mask"].bool()] for form in (batch, packed)]
    torch.testing.assert_close(*outputs, atol=1e-5, rtol=0)
    trained, weights = [p for p in encoder.parameters() if p.requires_grad], torch.randn_like(outputs[0])
    torch.testing.assert_close(
        *(torch.autograd.grad(output, trained, weights) for output in outputs), atol=2e-3, rtol=1e-3
    )


@pytest.mark.parametrize("seed", range(10))
def test_packing_loses_no_token(seed):
    batch = random_batch(seed)
    packed, real = pack(**batch), batch["attention_mask"].bool()
    assert torch.equal(packed["packed_ids"].flatten()[packed["packed_index"]][real], batch["input_ids"][real])
    assert (packed["packed_texts"] >= 0).sum() == real.sum()
    assert not pack(batch["input_ids"].flip(1), batch["attention_mask"].flip(1))  # padded on the left


@pytest.fixture
def data():
    return TextDataModule(tiny.write_table("a.csv", tiny.tickets()), batch_size=8)


@pytest.mark.parametrize("model_type", ["mpnet", "albert", "t5"])
def test_other_encoders_train_and_reload(model_type, data, tmp_path):
    model = TextClassifier(data.class_names, tiny.save_encoder(tmp_path / "encoder", model_type), layers=1)
    tiny.trainer(ModelCheckpoint(".", "best"), max_steps=2, limit_val_batches=0).fit(model, data)
    reloaded = TextClassifier.load_from_checkpoint("best.ckpt", weights_only=True)
    assert not model.encoder.packing
    assert torch.equal(model.eval()(random_batch()), reloaded.eval()(random_batch()))


def test_it_learns_and_its_checkpoint_needs_nothing_else(encoder, data, tmp_path):
    model = TextClassifier(data.class_names, shutil.copytree(encoder, tmp_path / "copy"), learning_rate=3e-3)
    assert all(module.training for module in model.modules())
    trainer = tiny.trainer(SABI(), ModelCheckpoint(".", "best"), max_epochs=8)
    trainer.fit(model, data)
    [scores] = trainer.test(model, data, verbose=False)
    assert scores["test/macro_f1"] > 0.9
    shutil.rmtree(tmp_path / "copy")
    reloaded = TextClassifier.load_from_checkpoint("best.ckpt", weights_only=True)
    assert tiny.trainer().test(reloaded, TextDataModule.load_from_checkpoint("best.ckpt"), verbose=False) == [scores]


def test_labels_keep_the_models_ids_in_another_file(encoder, data):
    model = TextClassifier(data.class_names, encoder)
    other = tiny.write_table("other.csv", [("is down", "outage"), ("my password", "login")])
    tiny.trainer().test(model, TextDataModule("a.csv", test_path=other), verbose=False)
    assert model.scores["test"].per_class["support"] == [0, 1, 1]
    with pytest.raises(ImbalanceError, match="does not know: 'new'"):
        tiny.trainer().test(model, TextDataModule("a.csv", test_path=tiny.write_table("new.csv", [("help", "new")])))


def test_an_encoder_that_does_not_exist():
    with pytest.raises(ImbalanceError, match="Could not load the encoder"):
        TextClassifier(["a", "b"], "./nowhere")
