"""How many labels it takes to find every class of an image pool: ``python -m benchmarks.discovery PATH``."""

import sys
import tempfile

import lightning as L
import numpy as np

import lightning_imbalance as li

BUDGET, STEP = 2000, 100


def labels_to_find_all(classes, count):
    firsts = np.unique(classes, return_index=True)[1]
    return firsts.max() + 1 if len(firsts) == count else f"over {len(classes)} ({len(firsts)} found)"


def main(path):
    data = li.ImageDataModule(path, batch_size=64)
    classes = data.rows["label"][data.rows["split"] == "train"].to_numpy(str)
    count = len(set(classes))
    at_random = [labels_to_find_all(np.random.default_rng(seed).permutation(classes), count) for seed in range(100)]
    print(f"random, 100 orders: {np.mean(at_random):.0f} ± {np.std(at_random):.0f}")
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
        print(f"frugal, seed {seed}: {labels_to_find_all(classes[loop.picks[:, 1].numpy()], count)}")


if __name__ == "__main__":
    main(sys.argv[1])
