"""``lora`` and ``auto``: adapters in a frozen backbone, kept only if they help."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from safetensors.torch import load_file

import lightning_imbalance as li
from tests import tiny
from tests.cli.test_commands import only_run
from tests.cli.test_recipes import parse


def fit(encoder, *callbacks, epochs=4, resumed=None, **options):
    torch.manual_seed(0)
    data = li.TextDataModule(tiny.write_table("text.csv", tiny.tickets()), batch_size=16)
    model = li.TextClassifier(data.class_names, encoder, **{"tuning": "lora", "learning_rate": 1e-2, **options})
    (trainer := tiny.trainer(*callbacks, max_epochs=epochs)).fit(model, data, ckpt_path=resumed)
    return model, trainer, data


@pytest.mark.parametrize("task", ["text", "image"])
@pytest.mark.parametrize("method", ["lora", "auto"])
def test_an_export_has_no_adapters_and_gives_what_was_tested(command, tasks, task, method):
    command(f"fit --config {task} --config {method} {tasks[task]} --model.learning_rate 1e-2")
    command(f"export --ckpt_path {only_run()}/best.ckpt --output model")
    assert not any("lora" in name for name in load_file(next(Path("model").glob("*.safetensors"))))
    command(f"predict --ckpt_path model {' '.join(tasks[task].split()[:2])} --output all.csv")
    tested = pd.read_csv(only_run() / "test_predictions.csv", index_col=0)
    predicted = pd.read_csv("all.csv", index_col=0).loc[tested.index]
    assert predicted["confidence"].tolist() == pytest.approx(tested["confidence"].tolist(), abs=1e-3)


def test_a_checkpoint_holds_what_trained_and_an_export_needs_no_backbone(encoder):
    own = shutil.copytree(encoder, "own")
    model, trainer, data = fit(own, epochs=2)
    trainer.save_checkpoint("lora.ckpt")
    names = [name for name in torch.load("lora.ckpt")["state_dict"] if name.startswith("encoder.")]
    assert model.is_adapted and names and all("lora_" in name for name in names)
    batch = next(iter(data.val_dataloader()))
    expected = model.cpu().eval()(batch)
    torch.testing.assert_close(li.TextClassifier.load_from_checkpoint("lora.ckpt", "cpu").eval()(batch), expected)
    li.export(model, "model")
    tiny.save_encoder(own, positions=32)
    with pytest.raises(li.ImbalanceError, match="same backbone"):
        li.load("lora.ckpt")
    shutil.rmtree(own)
    torch.testing.assert_close(li.load("model").model.cpu()(batch), expected, atol=1e-4, rtol=0)


def test_the_cosine_head_starts_from_the_class_means(encoder):
    still = {"head": "cosine", "learning_rate": 0.0, "head_learning_rate": 0.0}
    model, _, data = fit(encoder, li.CosineHeadStart(), epochs=1, **still)
    batches = list(data.train_dataloader())
    features = torch.nn.functional.normalize(torch.cat([model.cpu().eval().embed(batch) for batch in batches]))
    labels = torch.cat([batch["labels"] for batch in batches])
    means = torch.stack([features[labels == label].mean(0) for label in range(3)]) - features.mean(0)
    assert torch.cosine_similarity(means, model.head.weight).tolist() == pytest.approx([1, 1, 1], abs=1e-3)


def test_tuning_that_does_not_pay_stops_early_and_leaves_the_frozen_head(encoder, said):
    frozen, *_ = fit(
        encoder,
        li.WeightedSampling(),
        li.AutoTuning("val/loss", patience=1),
        frozen_share=0.4,
        epochs=10,
        learning_rate=100.0,
        head_learning_rate=0.03,
        lr_warmup=0.0,
    )
    assert not frozen.is_adapted and frozen.trainer.current_epoch == 5 and "is left out" in said()
    alone, *_ = fit(encoder, li.WeightedSampling(), tuning="frozen", head_learning_rate=0.03, lr_warmup=0.0)
    torch.testing.assert_close(frozen.head.state_dict(), alone.head.state_dict())


@pytest.mark.parametrize(("tuned", "epochs"), [((0.4, 0.3, 0.9, 0.9, 0.9), 7), ((0.2, 0.3, 0.4, 0.3, 0.9), 10)])
def test_adapters_go_on_while_they_are_catching_up(encoder, tuned, epochs):
    scores = (*[0.5] * 5, *tuned)
    script = LambdaCallback(on_validation_epoch_end=lambda _, module: module.log("score", scores[module.current_epoch]))
    model, *_ = fit(encoder, script, li.AutoTuning("score"), frozen_share=0.5, epochs=10)
    assert model.trainer.current_epoch == epochs and model.is_adapted == (epochs == 10)


def test_tuning_that_pays_is_kept_and_resumes_exactly(encoder, said):
    def run(**options):
        saver = ModelCheckpoint("saved", "{epoch}", save_top_k=-1, auto_insert_metric_name=False)
        callbacks = li.Rebalance(blend=0), li.AutoTuning("val/loss"), saver
        return fit(encoder, *callbacks, frozen_share=0.5, **options)[0]

    unbroken = run()
    assert unbroken.is_adapted and "adapters are kept" in said()
    for epoch in (0, 2):
        torch.testing.assert_close(run(resumed=f"saved/{epoch}.ckpt").state_dict(), unbroken.state_dict())


def test_auto_aims_at_the_monitored_score(command, tasks, said):
    command(f"fit --config text --config auto {tasks['text']} --monitor val/balanced_accuracy")
    assert "AutoTuning: val/balanced_accuracy" in said()
    assert "rebalance/val_balanced_accuracy" in next(only_run().rglob("metrics.csv")).read_text()


@pytest.mark.parametrize("order", ["--config large --config auto", "--config auto --config large"])
def test_large_replaces_the_backbone(order):
    assert "base" in parse(f"--config image {order}")["model.init_args.backbone"]
    assert "mpnet" in parse(f"--config text {order}")["model.init_args.encoder"]


@pytest.mark.parametrize("backbone", ["test_vit", "test_convnext", "test_efficientnet", "efficientvit_b0"])
def test_every_adapter_of_a_timm_backbone_gets_a_gradient(backbone):
    model = li.ImageClassifier(list("ab"), backbone, pretrained=False, image_size=64, tuning="lora")
    model(torch.randint(255, (2, 3, 64, 64), dtype=torch.uint8)).sum().backward()
    trained = {name: own for name, own in model.encoder.named_parameters() if own.requires_grad}
    assert trained and all("lora_" in name and own.grad is not None for name, own in trained.items())


def test_a_longformer_gets_global_attention_and_can_be_cut():
    model = li.TextClassifier(list("ab"), tiny.save_encoder("long", "longformer", positions=600), layers=1)
    assert model.hparams["pooling"] == "global"
    model(model.blank_batch()).sum().backward()
    assert all(own.grad is not None for own in model.parameters() if own.requires_grad)
    assert model.encoder.model.encoder.layer[0].attention.self.query_global.weight.requires_grad


@pytest.mark.parametrize(
    "said_there", [{"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}, {"pooling_mode": "cls"}]
)
def test_a_sentence_encoder_pools_as_it_was_trained(encoder, said_there):
    (folder := Path(shutil.copytree(encoder, "own"), "1_Pooling")).mkdir()
    (folder / "config.json").write_text(json.dumps(said_there))
    model = li.TextClassifier(list("ab"), "own").eval()
    batch = model.blank_batch()
    torch.testing.assert_close(model.embed(batch), model.encoder.model(**batch).last_hidden_state[:, 0])
