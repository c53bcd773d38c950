"""The CRF against pytorch-crf, with sentences of uneven length."""

from functools import partial

import torch
import torchcrf

from benchmarks.timing import DEVICE, compare, timed
from lightning_imbalance.data.tagging import bio_tags
from lightning_imbalance.nn import CRF, TunedCRF


def rows_for(size, length, num_tags):
    ours, theirs = CRF(num_tags).to(DEVICE), torchcrf.CRF(num_tags, batch_first=True).to(DEVICE)
    with torch.device(DEVICE):
        emissions, tags = (
            torch.randn(size, length, num_tags, requires_grad=True),
            torch.randint(num_tags, (size, length)),
        )
        mask = torch.arange(length) < torch.randint(length // 2, length + 1, (size, 1))
    shape = f"{size}x{length}x{num_tags}"
    yield compare(
        f"CRF loss and backward, {shape}",
        "pytorch-crf",
        timed(lambda: ours.nll(emissions, tags, mask).sum().backward(), 5),
        timed(lambda: (-theirs(emissions, tags, mask)).backward(), 5),
    )
    tuned = TunedCRF(bio_tags([f"type{number}" for number in range(num_tags // 2)])).to(DEVICE)
    for what, layer in (("Viterbi", ours), ("Decoding likely spans", tuned)):
        with torch.no_grad():
            decoders = (timed(partial(each.decode, emissions, mask), 5) for each in (layer, theirs))
            row = compare(f"{what}, {shape}", "pytorch-crf's Viterbi", *decoders)
        yield row


def run(options):
    for shape in ((64, 60, 17), (16, 256, 17), (32, 128, 73)):
        yield from rows_for(*shape)
