"""A resumed run ends exactly as an unbroken one does."""

import multiprocessing
import os
import signal

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from torch.utils.data import Subset, TensorDataset

import lightning_imbalance as li
from tests import tiny
from tests.sampling.resuming import assert_same_ending, augmented, run, savers
from tests.sampling.toys import METHODS, Items, X, Y, fit, loader

pytestmark = pytest.mark.filterwarnings("ignore:Be aware", "ignore:Checkpoint directory")

CASES = {
    "plain": (
        {},
        ["end-0", "end-3", "step-1-2", "step-1-7", "step-4-0", "step-4-7", "validation-1-7", "validation-4-7"],
    ),
    "val_check_interval": ({"val_check_interval": 3}, ["step-1-5", "step-1-7", "validation-1-5", "validation-4-2"]),
    "check_val_every_n_epoch": ({"check_val_every_n_epoch": 2}, ["step-2-7", "step-3-7", "validation-3-7"]),
    "accumulation": ({"accumulate_grad_batches": 2, "limit_train_batches": 6}, ["step-4-3", "step-2-5", "end-3"]),
    "weight averaging": ({"averages": True}, ["step-0-3", "step-4-7", "validation-2-7", "end-3"]),
    "max_steps": ({"max_epochs": -1, "max_steps": 45}, ["end-3", "step-4-1", "step-3-7"]),
    "refresh": ({"options": {"source": "refresh"}}, ["step-4-3", "validation-3-7"]),
}


@pytest.mark.parametrize("case", CASES)
def test_resuming_from_any_moment(method, case, tmp_path):
    settings, names = CASES[case]
    unbroken = run(method, *savers(tmp_path), **settings)
    for name in names:
        assert_same_ending(run(method, seed=99, ckpt_path=tmp_path / f"{name}.ckpt", **settings), unbroken)


def test_neither_workers_nor_saving_change_the_run(method, tmp_path):
    unbroken = run(method)
    assert_same_ending(run(method, *savers(tmp_path), workers=2), unbroken)
    assert_same_ending(run(method, seed=99, workers=1, ckpt_path=tmp_path / "step-4-2.ckpt"), unbroken)
    assert_same_ending(run(method, seed=99, workers=2, ckpt_path=tmp_path / "end-3.ckpt"), unbroken)


def test_resuming_twice(method, tmp_path):
    unbroken = run(method, *savers(tmp_path / "first"))
    run(method, *savers(tmp_path / "second"), seed=1, ckpt_path=tmp_path / "first/step-1-7.ckpt")
    for name in ("validation-1-7", "end-1", "step-2-3"):
        assert_same_ending(run(method, seed=2, ckpt_path=tmp_path / f"second/{name}.ckpt"), unbroken)


def test_resuming_a_run_that_max_steps_cut_short(method, tmp_path):
    run(method, ModelCheckpoint(tmp_path, "cut"), max_steps=35)
    for limit in (48, -1):
        assert_same_ending(run(method, seed=99, max_steps=limit, ckpt_path=tmp_path / "cut.ckpt"), run(method))


def run_until_killed(method):
    def kill(trainer, *_):
        if trainer.global_step == 37:
            os.kill(os.getpid(), signal.SIGKILL)

    run(method, ModelCheckpoint(".", method, every_n_train_steps=5), LambdaCallback(on_after_backward=kill))


def test_a_killed_run_resumes_from_its_last_checkpoint(method):
    process = multiprocessing.Process(target=run_until_killed, args=(method,))
    process.start()
    process.join(120)
    assert process.exitcode == -signal.SIGKILL
    assert torch.load(f"{method}.ckpt", weights_only=True)["global_step"] == 35
    assert_same_ending(run(method, seed=99, ckpt_path=f"{method}.ckpt"), run(method))


@pytest.mark.parametrize(
    ("train", "message"),
    [
        (loader(TensorDataset(X, Y.flip(0))), "different data"),
        (loader(TensorDataset(X + 1, Y)), "different data"),
        (loader(TensorDataset(X[:50], Y[:50])), "different data"),
        (loader(batch_size=4), "mid-epoch with batch size 8"),
    ],
)
def test_resuming_on_other_data_is_refused(method, train, message, tmp_path):
    fit([*METHODS[method](), *savers(tmp_path)], max_epochs=1)
    with pytest.raises(li.ImbalanceError, match=message):
        fit(METHODS[method](), train=train, ckpt_path=tmp_path / "step-0-3.ckpt")


def test_resuming_with_another_method_or_format_is_refused(method, tmp_path):
    fit([*METHODS[method](), *savers(tmp_path)], max_epochs=1)
    with pytest.raises(li.ImbalanceError, match="this Trainer has PredictionHistory"):
        fit([li.PredictionHistory()], ckpt_path=tmp_path / "end-0.ckpt")
    checkpoint = torch.load(tmp_path / "end-0.ckpt", weights_only=True)
    state = checkpoint["callbacks"][METHODS[method]()[0].state_key]
    assert state["format"] == 2
    state["format"] = 3
    torch.save(checkpoint, "later.ckpt")
    with pytest.raises(li.ImbalanceError, match=r"format 3.*Upgrade"):
        fit(METHODS[method](), ckpt_path="later.ckpt")


def test_a_plain_checkpoint_can_go_on_with_a_callback_and_the_reverse(method, tmp_path):
    fit(savers(tmp_path / "plain"), max_epochs=1)
    trainer = fit([*METHODS[method](), *savers(tmp_path)], ckpt_path=tmp_path / "plain/step-0-3.ckpt")
    assert trainer.global_step == fit([], ckpt_path=tmp_path / "step-2-3.ckpt").global_step == 40


def test_a_checkpoint_loads_where_this_library_is_not_installed(tmp_path):
    for method in METHODS:
        fit([*METHODS[method](), *savers(tmp_path / method)], max_epochs=3)
    script = "import glob, sys, torch; sys.modules['lightning_imbalance'] = None; "
    script += "print(len([torch.load(path, weights_only=False) for path in glob.glob('*/step-2-3.ckpt')]))"
    assert tiny.finish(tiny.run_python("-c", script)).strip() == str(len(METHODS))


def test_another_split_with_the_same_labels_is_refused_even_if_augmented(method, tmp_path):
    first, second = (loader(Subset(Items(augmented), Y.argsort(stable=True)[start:54:2])) for start in (0, 1))
    assert torch.equal(Y[first.dataset.indices], Y[second.dataset.indices])
    fit([*METHODS[method](), *savers(tmp_path)], train=first, max_epochs=1)
    with pytest.raises(li.ImbalanceError, match="different data"):
        fit(METHODS[method](), train=second, ckpt_path=tmp_path / "end-0.ckpt")
