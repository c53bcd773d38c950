"""Each change to the head has to earn its place on validation data."""

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from sklearn.metrics import balanced_accuracy_score
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

import lightning_imbalance as li
from lightning_imbalance.functional.class_means import class_mean_head
from tests.rebalance.models import Net, fit, loaders, mean_recall, rows

SMALL = DataLoader(TensorDataset(*rows(200, (0.6, 0.3, 0.1))), 50), loaders((1.0, 1.0, 1.0))[1]


def untrainable_line():
    """A head that is wrong on purpose, and that training does not move."""
    module = Net(nn.Linear(8, 3), learning_rate=0.0)
    module.net.weight.data, module.net.bias.data = -0.1 * torch.eye(3, 8), torch.zeros(3)
    return module


def expected_means(x, y):
    weight, bias = class_mean_head(x, y, 3)
    return weight, bias + SMALL[0].dataset.tensors[1].bincount().log()


@pytest.mark.parametrize("limit", [{"max_epochs": 2}, {"max_steps": 3}])
def test_the_blend_lies_between_the_trained_head_and_the_class_means(limit, said):
    batches, rebalance = [], li.Rebalance(None, 0, class_mean_head=False, blend=0.25)
    watch = LambdaCallback(on_train_batch_start=lambda trainer, module, batch, index: batches.append(batch))
    fit(module := untrainable_line(), rebalance, watch, data=SMALL, **limit)
    weight, bias = expected_means(*map(torch.cat, zip(*batches[-4:], strict=True)))
    torch.testing.assert_close(module.net.weight, 0.25 * weight - 0.075 * torch.eye(3, 8), atol=0.01, rtol=0)
    torch.testing.assert_close(module.net.bias.diff(), 0.25 * bias.diff(), atol=0.01, rtol=0)
    assert "the final weights are with the blend" in said()


def test_an_untrained_head_starts_from_the_class_means(said):
    fit(module := untrainable_line(), li.Rebalance(None, 0, blend=0), data=SMALL)
    torch.testing.assert_close(module.net.weight, expected_means(*SMALL[0].dataset.tensors)[0], atol=0.02, rtol=0)
    assert "starts from the class means" in said()


def test_class_means_that_are_worse_than_the_head_are_left_out(said):
    """The rare class lies on one side of the other, but for a few far outliers that drag its mean across."""

    def misleading(x, y):
        x = torch.randn(len(y), 8) * 0.1 + y[:, None]
        x[y.nonzero()[::8, 0]] = -40
        return TensorDataset(x, y)

    module = Net(nn.Linear(8, 2), learning_rate=0.0)
    module.net.weight.data, module.net.bias.data = (
        1e-3 * torch.tensor([[0.0], [1]]).repeat(1, 8),
        torch.tensor([0, -4e-3]),
    )
    before = module.net.weight.clone()
    fit(module, li.Rebalance(), data=loaders((0.8, 0.2), pack=misleading), max_epochs=1)
    assert torch.equal(module.net.weight, before) and module.net.bias.tolist() == pytest.approx([0, -4e-3])
    assert (
        "starts as it is" in said() and "without offsets (no gain on validation data) and without the blend" in said()
    )


def test_without_validation_data_only_the_offsets_of_theory_are_added(said):
    module, y = untrainable_line(), SMALL[0].dataset.tensors[1]
    fit(module, li.Rebalance("balanced_accuracy", power=0), data=SMALL, limit_val_batches=0)
    assert torch.equal(module.net.weight, -0.1 * torch.eye(3, 8)) and "no validation data" in said()
    torch.testing.assert_close(module.net.bias.diff(), -y.bincount().log().diff())


def test_the_logged_score_is_about_that_of_the_weights():
    trainer = fit(module := Net(), li.Rebalance("balanced_accuracy"), data=loaders((0.6, 0.3, 0.1)))
    assert trainer.callback_metrics["rebalance/val_balanced_accuracy"] == pytest.approx(
        balanced_accuracy_score(rows(700, (0.6, 0.3, 0.1), 700)[1], torch.cat(module.validated)), abs=0.02
    )


def test_a_very_wide_head_is_left_alone(said):
    fit(Net(nn.Sequential(nn.Linear(8, 9000), nn.Linear(9000, 3))), li.Rebalance(), data=SMALL, max_epochs=1)
    assert said().count("more than 8,192 inputs") == 2


def test_a_head_that_the_user_sets_between_two_fits_is_kept():
    seen = []
    note = LambdaCallback(on_before_backward=lambda _, module, __: seen.append(module.net[2].bias.tolist()))
    trainer = fit(module := Net(), li.Rebalance(), note, data=SMALL, max_epochs=2)
    trainer.fit_loop.max_epochs = 4
    module.net[2].bias.data.fill_(7)
    trainer.fit(module, *SMALL)
    assert seen[8] == [7, 7, 7]


def test_the_passes_leave_no_trace_in_the_users_module():
    class Collects(Net):
        def validation_step(self, batch, batch_idx):
            self.validated.append(batch[1])
            self.log("val_loss", F.cross_entropy(self(batch[0]), batch[1]))

    fit(module := Collects(nn.Sequential(nn.BatchNorm1d(8), nn.Linear(8, 3))), li.Rebalance(), data=SMALL)
    assert len(module.drawn) == 600 and module.net[0].num_batches_tracked == 12
    assert torch.equal(torch.cat(module.validated), SMALL[1].dataset.tensors[1])


def test_several_validation_loaders_and_limits_on_them():
    class Several(Net):
        def validation_step(self, batch, batch_idx, dataloader_idx):
            super().validation_step(batch, batch_idx)

    biases, (train, val) = [], loaders()
    short = DataLoader(TensorDataset(*val.dataset[:512]), 256)
    for module, data in ((Net, (train, short)), (Several, (train, [val, SMALL[1]]))):
        torch.manual_seed(0)
        fit(module := module(), li.Rebalance(), data=data, limit_val_batches=2, num_sanity_val_steps=0)
        biases.append(module.net[2].bias)
    assert torch.equal(*biases) and len(module.validated) == 4


def test_validation_batches_without_labels_are_refused():
    class Unlabelled(Net):
        def validation_step(self, batch, batch_idx):
            self(batch[0])

    with pytest.raises(li.ImbalanceError, match="label for each row of a validation batch"):
        fit(module := Unlabelled(), li.Rebalance(), data=(SMALL[0], DataLoader(TensorDataset(rows(9)[0]), 8)))
    assert not any(layer._forward_hooks for layer in module.modules())


def test_beside_another_sampler():
    fit(module := Net(), li.Rebalance("balanced_accuracy", power=0), li.SABI(warmup_epochs=1))
    assert mean_recall(module) > 0.65
    with pytest.raises(li.ImbalanceError, match="both set the sampling weights"):
        fit(Net(), li.Rebalance(), li.SABI())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(("recall",), "objective"), ((None, 0, False, 0), "nothing to do"), (("macro_f1", 0, True, 50), "from 0 to 1")],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(li.ImbalanceError, match=message):
        li.Rebalance(*arguments)
