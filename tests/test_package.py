import lightning_imbalance
from tests import tiny

WITHOUT_EXTRAS = """
import sys
extras = ("transformers", "timm", "medmnist", "wandb", "datasets", "torchvision")
import lightning_imbalance
from lightning_imbalance.cli.main import main
main(["recipes"])
assert not {*extras, "torch"} & set(sys.modules)

import lightning.pytorch  # torchmetrics imports some of them if they are installed
sys.modules.update(dict.fromkeys(extras))  # importing any of them now fails
main("fit --config digits --config sabi --trainer.max_epochs 3".split())
for flags in ("text --data.path a.csv", "digits --model.backbone resnet18", "digits --config wandb"):
    try:
        main(f"fit --config {flags}".split())
    except SystemExit as stop:
        print(stop)
"""


def test_the_extras_are_optional_and_named_when_missing():
    tiny.write_table("a.csv", tiny.tickets())
    output = tiny.finish(tiny.run_python("-c", WITHOUT_EXTRAS))
    assert "metrics.json" in output
    assert all(f'pip install ".[{extra}]"' in output for extra in ("text", "vision", "wandb"))


def test_every_public_name_imports_and_is_documented():
    assert all(getattr(lightning_imbalance, name).__doc__ for name in lightning_imbalance.__all__)
