"""The head that Rebalance leaves at the end of an epoch."""

import lightning.pytorch as pl
import pytest
import torch
from torch.utils.data import TensorDataset

import lightning_imbalance as li
from lightning_imbalance.functional.class_means import class_mean_head
from tests.sampling.toys import Toy, X, Y, fit, loader


def trained(*callbacks, blend, kind=Toy, data=None, **settings):
    torch.manual_seed(0)
    fit([li.Rebalance(power=0, blend=blend), *callbacks], module := kind(learning_rate=0.05), data, **settings)
    return module.eval()


@pytest.mark.parametrize("limit", [{"max_epochs": 3}, {"max_epochs": -1, "max_steps": 20}])
def test_it_ends_between_the_trained_head_and_the_class_means(limit):
    plain, blended = (trained(blend=blend, **limit).model for blend in (0, 0.25))
    weight, bias = class_mean_head(plain[:3](X[:, 1:]).detach(), Y, 3)
    bias += (Y.bincount() / len(Y)).log()
    assert torch.equal(blended[0].weight, plain[0].weight)
    assert torch.allclose(blended[3].weight, 0.75 * plain[3].weight + 0.25 * weight, atol=1e-2)
    assert torch.allclose(blended[3].bias.diff(), (0.75 * plain[3].bias + 0.25 * bias).diff(), atol=1e-2)


def test_each_validation_sees_the_head_that_a_fit_would_end_with(said):
    seen = []
    note = pl.callbacks.LambdaCallback(on_validation_start=lambda _, module: seen.append(module.model[3].bias.clone()))
    trained(note, blend=0.5, max_epochs=3, num_sanity_val_steps=0)
    assert said().count("of the way to the class means") == 1
    assert all(torch.equal(trained(blend=0.5, max_epochs=epochs).model[3].bias, seen[epochs - 1]) for epochs in (1, 3))


def test_a_very_wide_head_is_left_alone(said):
    fit([li.Rebalance()], Toy(torch.nn.Sequential(torch.nn.Linear(4, 9000), torch.nn.Linear(9000, 3))), max_epochs=1)
    assert said().count("more than 8,192 inputs") == 2


def test_a_run_that_is_made_longer_goes_on_from_the_trained_head():
    trained(pl.callbacks.ModelCheckpoint("saved", "short"), blend=0.5, max_epochs=2)
    resumed = trained(blend=0.5, max_epochs=4, ckpt_path="saved/short.ckpt")
    assert torch.equal(resumed(X), trained(blend=0.5, max_epochs=4)(X))


def test_a_head_that_the_user_sets_between_two_fits_is_kept():
    trainer = fit([li.Rebalance(class_mean_head=False)], module := Toy(learning_rate=0.05), max_epochs=2)
    module.learning_rate, trainer.fit_loop.max_epochs, seen = 0.0, 4, []
    module.model[3].bias.data.fill_(7)
    module.model[3].register_forward_pre_hook(
        lambda layer, _: seen.append(layer.bias.tolist()) if layer.training else None
    )
    trainer.fit(module, loader(shuffle=True), loader())
    assert seen[0] == [7, 7, 7]


def test_a_head_that_learnt_other_labels_is_left_alone(said):
    class Shifted(Toy):
        def unpack(self, batch):
            return batch[0], (batch[1] + 1) % 3

    data = loader(TensorDataset(X, Y))
    plain, blended = (trained(blend=blend, kind=Shifted, data=data, max_epochs=8) for blend in (0, 0.5))
    assert torch.equal(plain(X), blended(X)) and "has not learnt the data set's labels" in said()
