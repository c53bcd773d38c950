"""The manual's Python runs, and its links lead somewhere."""

import re
from pathlib import Path

import pytest
import torch

from docs.make_api import reference
from tests import tiny

PAGES = [*tiny.ROOT.glob("*.md"), *tiny.ROOT.glob("docs/*.md")]


def run_blocks(page, scope):
    for block in re.findall(r"```python\n(.*?)```", (tiny.ROOT / "docs" / page).read_text("utf-8"), re.DOTALL):
        exec(block, scope)
    return scope


def test_the_pages_on_your_own_model_and_on_active_learning():
    scope = run_blocks("own-model.md", {})
    assert scope["trainer"].current_epoch == 6
    run_blocks("active-learning.md", scope)
    assert len(list(Path("lightning_logs").glob("*/rounds.csv"))) == 2


def test_the_pages_on_data_labelling_and_decisions(encoder, monkeypatch):
    import lightning_imbalance as li

    defaults = li.TextClassifier.__init__.__defaults__
    monkeypatch.setattr(li.TextClassifier.__init__, "__defaults__", (encoder, *defaults[1:]))  # in place of a download
    tiny.write_table("tickets.csv", tiny.tickets())
    run_blocks("data.md", {})
    assert len(run_blocks("labelling.md", {})["data"].project.labels()) == 60
    li.export(li.TextClassifier(["a", "b"]), "model")
    inputs = torch.randn(40, 3)
    scope = {"network": torch.nn.Linear(3, 2), "val_loader": [(inputs, torch.arange(40) % 2)], "inputs": inputs}
    assert run_blocks("decisions.md", scope)["classes"][1::2].float().mean() >= 0.95


def test_the_api_reference_is_current():
    assert (tiny.ROOT / "docs/api.md").read_text("utf-8") == reference(), "run `make api`"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    targets = re.findall(r"\[[^]\n]*[A-Za-z`][^]\n]*\]\((?!https?:)([^)]+)", page.read_text("utf-8"))
    for target, _, anchor in (target.partition("#") for target in targets):
        path = page.parent / target if target else page
        assert path.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text("utf-8").lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]


def test_the_page_on_several_labels():
    scope = run_blocks("multi-label.md", {})
    assert scope["decisions"][scope["y"][:, 2] == 1, 2].float().mean() > 0.3


def test_the_page_on_other_loops():
    scope = run_blocks("any-loop.md", {})
    y = torch.arange(6000) % 3
    x = torch.randn(6000, 3) + 2 * torch.eye(3)[y]
    for logits in (scope["plain"](x), scope["with_fabric"](x), scope["with_trainer"](x)["logits"]):
        assert (logits.argmax(1) == y).float().mean() > 0.84  # the best possible is 0.866
