"""What each of two processes runs. It saves what it saw, for ``test_two_ranks`` to check.

Usage: ``python -m tests.two_ranks ENCODER NODES``, in a folder made by :func:`write_data`.
"""

import os
import sys

import torch
from lightning.pytorch.callbacks import Callback, ModelCheckpoint
from torch.utils.data import TensorDataset

import lightning_imbalance as li
from tests import tiny
from tests.label_sets import toys as multi_label
from tests.sampling import loaders, resuming
from tests.sampling.toys import METHODS, Toy, X, Y, fit, loader

RESUMED = ("end-3", "step-4-1", "step-1-3")


def write_data():
    tiny.write_table("text.csv", tiny.tickets((70, 25, 18)))
    for seed, (split, count) in enumerate({"tagged": 80, "val": 9, "test": 17}.items()):
        tiny.write_conll(f"{split}.conll", tiny.sentences(count, seed))
    tiny.write_npz("images.npz")


def tasks(encoder):
    """Each evaluation split has an odd size, and for some the last batch of one rank is nothing but padding."""
    torch.manual_seed(0)
    text = li.TextDataModule("text.csv", batch_size=2)
    tagged = li.TaggingDataModule("tagged.conll", val_path="val.conll", test_path="test.conll", batch_size=4)
    images = li.ImageDataModule("images.npz", batch_size=4)
    return [
        (li.TextClassifier(text.class_names, encoder), text),
        (li.SequenceTagger(tagged.class_names, encoder), tagged),
        (li.ImageClassifier(images.class_names, "small", image_size=16, attention="fsa"), images),
    ]


def evaluate(encoder, **settings):
    results = []
    for model, data in tasks(encoder):
        trainer = tiny.trainer(**settings)
        results += [*trainer.validate(model, data, verbose=False), *trainer.test(model, data, verbose=False)]
    return results


def picks_with_fixed_weights(encoder, **settings):
    picks = []
    for strategy in ("ddsud", "easal", "frugal"):
        model, data = tasks(encoder)[1]
        model.hparams.update(learning_rate=0.0, head_learning_rate=0.0)
        loop = li.ActiveLearningLoop(strategy, initial=0.1, step=0.2, budget=0.5, self_training=1, output_dir=strategy)
        tiny.trainer(loop, max_epochs=1, **settings).fit(model, data)
        picks.append([loop.picks.tolist(), loop.guesses["examples"].tolist(), loop.guesses["tags"].tolist()])
    return picks


def rebalanced_with_fixed_weights(encoder, **settings):
    model, data = tasks(encoder)[0]
    model.hparams.update(learning_rate=0.0, head_learning_rate=0.0)
    users = Toy(learning_rate=0.0)
    for layer in (*model.modules(), *users.modules()):
        if isinstance(layer, torch.nn.Dropout):
            layer.p = 0.0  # the blend's features come from training, where each rank drops others
    tiny.trainer(li.Rebalance(), max_epochs=1, **settings).fit(model, data)
    fit([li.Rebalance()], users, max_epochs=1, **settings)
    parts = model.head.bias, model.rule.offset, users.model[3].bias
    return torch.cat(parts).tolist()


def adapted(encoder, **settings):
    data = li.TextDataModule("text.csv", batch_size=8)
    model = li.TextClassifier(data.class_names, encoder, tuning="lora", frozen_share=0.5)
    tiny.trainer(li.Rebalance(blend=0), max_epochs=2, **settings).fit(model, data)
    return model.is_adapted, resuming.plain(dict(model.state_dict()))


def sampled(method, **settings):
    torch.manual_seed(int(os.environ.get("RANK", 0)))  # under torchrun the ranks are seeded differently
    callbacks, module = METHODS[method](), Toy()
    fit(callbacks, module, **settings)
    return dict(module.seen), resuming.plain([callback.state_dict() for callback in callbacks])


def everything(encoder, ddp):
    results = {"evaluated": evaluate(encoder, **ddp), "picks": picks_with_fixed_weights(encoder, **ddp)}
    for method in METHODS:
        unbroken = resuming.run(method, *resuming.savers(method), **ddp)
        for workers, name in zip((0, 1, 0), RESUMED, strict=True):
            resumed = resuming.run(method, seed=9, workers=workers, ckpt_path=f"{method}/{name}.ckpt", **ddp)
            results[method, name] = resumed, unbroken
    for index, (model, data) in enumerate(tasks(encoder)):
        sabi = li.SABI(warmup_epochs=1, source="refresh" if index == 2 else "train")
        tiny.trainer(sabi, max_epochs=2, limit_val_batches=1, **ddp).fit(model, data)
        results["trained", index] = resuming.plain({"history": sabi.state_dict(), "head": model.head.weight})
    for method in ("sabi", "rebalance"):
        unbroken = multi_label.run(method, *resuming.savers(f"sets-{method}"), **ddp)
        results["sets", method] = (
            multi_label.run(method, seed=9, ckpt_path=f"sets-{method}/step-2-1.ckpt", **ddp),
            unbroken,
        )
    results["grouped"] = loaders.grouped_run("sabi", loaders.by_tokens, **ddp)
    results["stream"] = loaders.streamed_run(**ddp)
    results["sampler"] = list(li.RebalancedSampler(Y))
    results["adapted"] = adapted(encoder, **ddp)
    results["rebalanced"] = rebalanced_with_fixed_weights(encoder, **ddp)
    try:
        fit([li.SABI()], train=loader(TensorDataset(X, Y.roll(torch.distributed.get_rank()))), **ddp)
    except li.ImbalanceError as error:
        results["refusal"] = str(error)
    return results


class Reports(Callback):
    """Under ddp_spawn, only files and the final weights come back from the ranks."""

    def on_train_end(self, trainer, module):
        torch.save(
            {self.method: (dict(module.seen), resuming.plain(module.state_dict()))},
            f"{self.method}-{trainer.global_rank}.pt",
        )


def spawned(method):
    (reports := Reports()).method = method
    saver = ModelCheckpoint("spawned", method, save_weights_only=True)
    fit(
        [*METHODS[method](), reports, saver],
        module := Toy(),
        strategy="ddp_spawn",
        devices=2,
    )
    return module


if __name__ == "__main__":
    tiny.preload_for_workers()
    nodes = int(sys.argv[2])
    ddp = {"strategy": "ddp", "devices": 2 // nodes, "num_nodes": nodes}
    results = {method: sampled(method, **ddp) for method in METHODS}
    if nodes == 1:
        results |= everything(sys.argv[1], ddp)
    torch.save(results, f"rank-{torch.distributed.get_rank()}.pt")
