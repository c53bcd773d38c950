"""A training step never waits for the device, and compiles without breaks. Neither check needs a GPU."""

from collections import defaultdict

import lightning.pytorch as pl
import pytest
import torch
from torch._dynamo.testing import CompileCounter
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

import lightning_imbalance as li
from lightning_imbalance.functional import crf
from lightning_imbalance.nn.crf import CRF
from tests import tiny, two_ranks
from tests.sampling.toys import METHODS, Toy, fit, loader

READS = {"item", "tolist", "numpy", "cpu", "equal", "nonzero", "unique", "bincount", "masked_select"}
READS |= {"__bool__", "__int__", "__float__", "__index__", "__array__"}


class Device(TorchFunctionMode, pl.Callback):
    """Treats weights, batches and all that comes of them as on a device, and notes each step's reads of them."""

    def __init__(self, module):
        super().__init__()
        self.held, self.reads, self.step = WeakIdKeyDictionary(), defaultdict(list), None
        module.on_after_batch_transfer = lambda batch, index: self.hold(batch, *module.parameters())

    def hold(self, first, *others):
        self.held.update((own, True) for own in tree_leaves([first, others]) if isinstance(own, torch.Tensor))
        return first

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result, name = function(*args, **kwargs or {}), getattr(function, "__name__", "")
        if not (held := [own for own in tree_leaves([args, kwargs]) if torch.is_tensor(own) and own in self.held]):
            return result
        if function == torch.Tensor.is_cpu.__get__:
            return False
        is_masked = name == "__getitem__" and any(own.dtype == torch.bool and own is not args[0] for own in held)
        if name in READS or is_masked:
            self.reads[self.step].append(name)
            return result
        return self.hold(result, args[0] if name == "__setitem__" else None)

    def on_train_batch_start(self, trainer, module, batch, index):
        self.step = (trainer.current_epoch, index) if 0 < index < trainer.num_training_batches - 1 else None
        self.reads[self.step] += []

    def in_steps(self):
        """Give the reads from each epoch's second step to its last but one."""
        assert len(self.reads) > 4
        return {name for step, names in self.reads.items() if step for name in names}


class Silent(Toy):
    def note(self, x, logits, y):
        pass


def reads_in_steps(module, train):
    with (device := Device(module)):
        train(device)
    return device.in_steps()


def test_a_read_is_noticed():
    assert "tolist" in reads_in_steps(module := Toy(), lambda device: fit([device], module, max_epochs=1))


@pytest.mark.parametrize("method", METHODS)
def test_no_callback_reads_a_value_back(method):
    assert not reads_in_steps(
        module := Silent(), lambda device: fit([device, *METHODS[method]()], module, max_epochs=3)
    )


@pytest.mark.parametrize("task", range(3))
def test_no_module_reads_a_value_back(task, encoder):
    two_ranks.write_data()
    module, data = list(two_ranks.tasks(encoder))[task]
    assert not reads_in_steps(
        module, lambda device: tiny.trainer(device, li.SABI(warmup_epochs=1), max_epochs=2).fit(module, data)
    )


def test_the_crf_needs_no_values():
    with torch.device("meta"):  # which has none to read
        found = crf.nll_with_gradients(
            torch.empty(2, 6, 5), torch.empty(5, 5), torch.zeros(2, 6).long(), torch.ones(2).long()
        )
    assert [tuple(own.shape) for own in found] == [(2,), (2, 6, 5), (2, 5, 5)]


def test_the_crf_compiles_once_for_all_shapes():
    layer, counter = CRF(3, tag_names=["O", "B-PER", "I-PER"]), CompileCounter()
    compiled = torch.compile(layer, backend=counter, fullgraph=True, dynamic=True)
    for size, length in ((4, 7), (5, 9), (2, 6)):
        emissions, tags = torch.randn(size, length, 3, requires_grad=True), torch.randint(2, (size, length))
        losses = [own(emissions, tags, torch.rand(size, length) < 2).sum() for own in (compiled, layer)]
        torch.testing.assert_close(*(torch.autograd.grad(loss, emissions) for loss in losses))
    assert counter.frame_count == 1


@pytest.mark.parametrize("method", ["sabi", "rebalance"])
def test_a_callback_neither_breaks_the_graph_nor_compiles_again(method):
    module, counter, counts = Silent(), CompileCounter(), []
    module.model.compile(backend=counter, fullgraph=True)
    watch = pl.callbacks.LambdaCallback(on_train_epoch_end=lambda *_: counts.append(counter.frame_count))
    fit([*METHODS[method](), watch], module, loader(shuffle=True, drop_last=True))
    assert 0 < counts[1] == counts[-1]


def test_an_encoder_gives_on_a_device_what_it_gives_on_the_host(encoder):
    module = li.TextClassifier(["a", "b"], encoder).eval()
    batch = dict(module.encoder.tokenizer(["refund", "my password is locked"], padding=True, return_tensors="pt"))
    with (device := Device(module)):
        found = module.encoder.vector(device.hold(batch))
    torch.testing.assert_close(found, module.encoder.vector(batch))
    assert not device.reads
