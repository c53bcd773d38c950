"""How many labels it takes to find every class of an image pool: ``python -m benchmarks.discovery PATH``."""

import sys
import tempfile

import lightning as L
import numpy as np

import lightning_imbalance as li

BUDGET, STEP = 2000, 100


def report(name, orders, count):
    """Print the classes that each order of labels has found along the way, and when it has found them all."""
    firsts = [np.unique(order, return_index=True)[1] for order in orders]
    for labels in (BUDGET // 4, BUDGET // 2, BUDGET):
        found = [(own < labels).sum() for own in firsts]
        print(f"{name}, {labels} labels: {np.mean(found):.1f} ± {np.std(found, ddof=1):.1f} classes")
    needed = [own.max() + 1 for own in firsts if len(own) == count]
    print(f"{name} finds all in {len(needed)} of {len(orders)} orders", f"at {np.mean(needed):.0f}" if needed else "")


def main(path):
    data = li.ImageDataModule(path, batch_size=64)
    classes = data.rows["label"][data.rows["split"] == "train"].to_numpy(str)
    count = len(set(classes))
    report("random", [np.random.default_rng(seed).permutation(classes) for seed in range(100)], count)
    orders = []
    for seed in (40, 41, 42):
        L.seed_everything(seed, verbose=False)
        backbone = {"backbone": "vit_small_patch14_dinov2.lvd142m", "image_size": 112, "pooling": "both"}
        model = li.ImageClassifier(data.class_names, **backbone, tuning="frozen")
        with tempfile.TemporaryDirectory() as folder:
            loop = li.ActiveLearningLoop("frugal", STEP, STEP, BUDGET, output_dir=folder)
            quiet = dict.fromkeys(
                ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False
            )
            L.Trainer(max_epochs=1, callbacks=[loop], **quiet).fit(model, data)
        orders.append(classes[loop.picks[:, 1].numpy()])
    report("frugal", orders, count)


if __name__ == "__main__":
    main(sys.argv[1])
