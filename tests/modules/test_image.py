import json
import math
import shutil
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, WeightedRandomSampler

from lightning_imbalance import ImageClassifier, ImageDataModule, ImbalanceError, WeightedSampling, export, load
from lightning_imbalance.reports.model_cost import model_cost
from tests import tiny

NAMES = ["0", "1", "2"]


def small(**options):
    return ImageClassifier(NAMES, "small", image_size=16, **options)


@pytest.fixture
def data():
    return ImageDataModule(tiny.write_npz("a.npz"), batch_size=16)


@pytest.mark.parametrize("options", [{}, {"learn_alpha": True, "temperature": 2.0, "train_weight": "expected"}])
def test_outputs_outside_training_do_not_depend_on_the_labels(data, options):
    model = small(attention="fsa", attention_options=options, logit_adjustment=1.0)
    tiny.trainer(max_epochs=2).fit(model, data)
    images, labels = torch.randint(256, (12, 3, 16, 16), dtype=torch.uint8), torch.arange(12) % 3
    seen = []
    model.head.register_forward_hook(lambda _, __, logits: seen.append(logits.clone()))
    for shift in (0, 1):
        loader = DataLoader(TensorDataset(images, (labels + shift) % 3), 12)
        tiny.trainer().validate(model, loader, verbose=False)
        tiny.trainer().test(model, loader, verbose=False)
        tiny.trainer().predict(model, loader)
    assert len(seen) == 6 and all(torch.equal(logits, seen[0]) for logits in seen)


def test_only_the_training_loss_sees_the_label():
    model, images = small(attention="fsa", flip="none", crop=1.0), torch.randint(256, (6, 3, 16, 16), dtype=torch.uint8)
    model.set_class_counts(torch.tensor([90, 9, 1]), torch.ones(3))
    inner = []
    model.loss.register_forward_hook(lambda _, args, __: inner.append(args[0]))
    handed = [model.loss_and_logits(images, torch.full((6,), label))[1] for label in (0, 2)]
    assert torch.equal(*handed) and not torch.allclose(*inner)


def test_wsfsa_learns_and_trains_its_pre_classifier(data):
    model = small(attention="fsa", learning_rate=1e-2, head_learning_rate=None)
    trainer = tiny.trainer(WeightedSampling(), ModelCheckpoint(".", "best"), max_epochs=15)
    trainer.fit(model, data)
    [scores] = trainer.test(model, data, verbose=False)
    assert scores["test/balanced_accuracy"] > 0.9 and scores["test/pre_classifier_accuracy"] > 0.9
    assert model.attention.class_weights().tolist() == pytest.approx([0.2, 0.5, 1])
    assert len(model.scores["test"].per_class["weight_error"]) == 3
    reloaded = ImageClassifier.load_from_checkpoint("best.ckpt", weights_only=True)
    assert tiny.trainer().test(reloaded, data, verbose=False) == [scores]


def test_fsa_adds_little_to_resnet18():
    names = list("abcdefg")
    plain, fsa = (ImageClassifier(names, pretrained=False, image_size=64, attention=kind) for kind in (None, "fsa"))
    plain, fsa = (model_cost(model, model.blank_images(1)) for model in (plain, fsa))
    assert fsa["parameters"] / plain["parameters"] == pytest.approx(1.012, abs=0.0005)
    assert plain["flops_per_example"] == pytest.approx(2 * 1.814e9 * (64 / 224) ** 2, rel=0.01)  # 1.81 GMAC at 224 px
    assert fsa["flops_per_example"] / plain["flops_per_example"] < 1.002 and fsa["milliseconds_per_example"] > 0


def timm_model(name, **sizes):
    import timm

    return timm.create_model(name, img_size=32, **sizes)


BACKBONES = {
    "ViT": (lambda: "test_vit", 2),
    "BEiT": (lambda: timm_model("beit_base_patch16_224", depth=1, embed_dim=24, num_heads=2), 2),
    "distilled DeiT": (lambda: timm_model("deit_tiny_distilled_patch16_224", depth=1), 2),
    "Swin": (lambda: timm_model("swin_tiny_patch4_window7_224", depths=(1, 1), num_heads=(1, 1), embed_dim=8), 4),
    "layers after pooling": (lambda: "mobilenetv3_small_050", 1),
    "the user's own": (lambda: nn.Conv2d(3, 6, 8, 8), 4),
}


@pytest.mark.parametrize("attention", [None, "fsa", "cbam"])
@pytest.mark.parametrize("name", BACKBONES)
def test_backbones(name, attention):
    make, side = BACKBONES[name]
    model = ImageClassifier(NAMES, make(), pretrained=False, image_size=32, attention=attention)
    images = torch.randint(256, (3, 1, 28, 28), dtype=torch.uint8)
    model.loss_and_logits(images, torch.arange(3))[0].backward()
    assert [name for name, p in model.named_parameters() if p.requires_grad and p.grad is None] == []
    assert attention is None or model.attention_maps(images).shape == (3, side, side)


def test_the_backbones_own_normalisation_is_used():
    for backbone, black in (("test_vit", [-1.0] * 3), ("resnet18", [-0.485 / 0.229, -0.456 / 0.224, -0.406 / 0.225])):
        model = ImageClassifier(NAMES, backbone, pretrained=False, image_size=32)
        assert model.transform(model.blank_images(1))[0, :, 0, 0].tolist() == pytest.approx(black)


def test_a_backbone_of_the_users_own_is_given_again_to_load(data):
    def make():
        return nn.Sequential(nn.Flatten(), nn.Linear(16 * 16, 5))

    grey = {"image_size": 16, "mean": [0.5], "std": [0.5]}
    tiny.trainer(ModelCheckpoint(".", "best"), max_epochs=1).fit(model := ImageClassifier(NAMES, make(), **grey), data)
    assert torch.equal(
        ImageClassifier.load_from_checkpoint("best.ckpt", backbone=make()).head.weight, model.head.weight
    )
    with pytest.raises(ImbalanceError, match="backbone is your own"):
        ImageClassifier.load_from_checkpoint("best.ckpt")
    with pytest.raises(ImbalanceError, match="needs a feature map"):
        ImageClassifier(NAMES, make(), attention="cbam", **grey)


@pytest.mark.parametrize(
    ("callbacks", "loss", "power"),
    [
        (list, "cross-entropy", 1.0),
        (lambda: [WeightedSampling(0.5)], "cross-entropy", 0.5),
        (lambda: [WeightedSampling(1.0)], "cross-entropy", 0.0),
        (list, "balanced-softmax", 0.0),
        (lambda: [WeightedSampling(0.5)], "class-balanced", 0.0),
    ],
)
def test_the_prior_is_corrected_once(data, callbacks, loss, power):
    model = small(loss=loss, logit_adjustment=1.0)
    tiny.trainer(*callbacks(), max_epochs=1).fit(model, data)
    expected = [power * math.log(40 / count) for count in (40, 16, 8)]
    assert (model.rule.offset - model.rule.offset[0]).tolist() == pytest.approx(expected, abs=0.01)
    images = model.eval().blank_images(1)
    torch.testing.assert_close(model(images), model.head(model.embed(images)) + model.rule.offset)


def test_the_users_own_weighted_sampler_counts_as_drawn(data):
    dataset, model = data.dataset("train"), small(logit_adjustment=1.0)
    sampler = WeightedRandomSampler(1 / dataset.labels.bincount()[dataset.labels], 64)
    tiny.trainer(max_epochs=1).fit(model, DataLoader(dataset, 16, sampler=sampler), data.val_dataloader())
    assert model.class_counts.tolist() == [40, 16, 8] and model.rule.offset.abs().max() < 1e-5


def test_ldam_weights_apply_for_the_last_fifth(data):
    model, weighted = small(loss="ldam", head="cosine"), []
    spy = LambdaCallback(on_after_backward=lambda *_: weighted.append(model.loss.progress >= model.loss.start))
    tiny.trainer(spy, max_epochs=5).fit(model, data)
    assert weighted == [False] * 16 + [True] * 4


def test_mixed_precision_with_clipping(data):
    model = small(attention="fsa")
    tiny.trainer(max_epochs=1, precision="bf16-mixed", gradient_clip_val=1.0).fit(model, data)
    assert math.isfinite(model.scores["val"].overall["loss"])


@pytest.mark.parametrize(
    "name", ["test_vit", "test_vit3", "efficientvit_b0", "efficientvit_m0", "deit_tiny_distilled_patch16_224"]
)
def test_a_backbone_pools_as_it_was_trained_and_leaves_no_parameter_without_a_gradient(name):
    model = ImageClassifier(NAMES, name, pretrained=False, image_size=224 if name.endswith("m0") else 64)
    images = torch.randn(2, 3, model.image_size, model.image_size)
    model(images).sum().backward()
    assert all(own.grad is not None for own in model.parameters() if own.requires_grad)
    own = model.eval().encoder.backbone(images)
    torch.testing.assert_close(model.embed(images), own if own.ndim == 2 else own.mean((2, 3)), atol=1e-4, rtol=1e-4)


def test_a_vit_of_format_1_still_averages_its_patches():
    old = ImageClassifier(NAMES, "test_vit", pretrained=False, image_size=32, pooling="patches").eval()
    export(old, "model")
    description = json.loads(Path("model/model.json").read_text())
    del description["arguments"]["pooling"]
    Path("model/model.json").write_text(json.dumps({**description, "format": 1}))
    export(load("model").model, "again")
    images = torch.randn(2, 3, 32, 32)
    assert all(torch.equal(load(folder).model.eval()(images), old(images)) for folder in ("model", "again"))


def test_an_export_does_not_need_the_place_that_its_backbone_came_from():
    import timm

    timm.models._hub.save_for_hf(timm.create_model("test_vit", depth=2), "own", model_args={"depth": 2})
    model = ImageClassifier(NAMES, "local-dir:own", image_size=32).eval()
    export(model, "model")
    shutil.rmtree("own")
    images = torch.randn(2, 3, 32, 32)
    assert len(model.encoder.backbone.blocks) == 2 and torch.equal(load("model").model.eval()(images), model(images))


def test_images_are_resized_as_the_backbone_was_trained_but_as_before_for_format_1():
    model = ImageClassifier(["a", "b"], "test_vit", False, 32, mean=[0.0] * 3, std=[1.0] * 3).eval()
    images = torch.randint(256, (2, 3, 8, 8), dtype=torch.uint8)
    for mode in ("bicubic", "bilinear"):
        expected = torch.nn.functional.interpolate(images / 255, 32, mode=mode).clamp(0, 1)
        torch.testing.assert_close(model.transform(images), expected)
        assert mode in model.describe()["preprocessing"]["resize"]
        model.open_format_1()
    assert ImageClassifier(**model.hparams).transform.interpolation == "bilinear"
