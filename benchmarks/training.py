"""Training throughput. Both sides train the same encoder on the same examples, with the same batch size."""

import tempfile

import torch

from benchmarks import workloads
from benchmarks.timing import DEVICE, compare, in_own_process, now, timed
from lightning_imbalance.cli.memory import keep_freed_memory

BATCHES = {"googlenews-t": 16, "ctas": 6, "image": 3}


def our_recipe(name, path):
    keep_freed_memory()  # as the command does
    if name == "image":
        return workloads.epoch_timer(*workloads.image_task(BATCHES[name]))
    model, data = workloads.task(name, path)
    return workloads.epoch_timer(model, workloads.sample_loader(data, BATCHES[name]))


def hugging_face_trainer(name, path, bfloat16):
    """As in its task guides: a task head, a padding collator and default arguments. Its tagger has no CRF."""
    import transformers

    ours, data = workloads.task(name, path)
    items = list(workloads.sample_loader(data, BATCHES[name]).dataset)
    sizes = {"num_labels": len(ours.class_names), "num_hidden_layers": ours.encoder.config.num_hidden_layers}
    if name == "ctas":
        model = transformers.AutoModelForTokenClassification.from_pretrained(ours.hparams["encoder"], **sizes)
        collator, rows = transformers.DataCollatorForTokenClassification(ours.tokenizer), list(map(_tagged_row, items))
    else:
        model = transformers.AutoModelForSequenceClassification.from_pretrained(ours.hparams["encoder"], **sizes)
        collator = transformers.DataCollatorWithPadding(ours.tokenizer)
        rows = [{key: value.tolist() for key, value in item.items()} for item in items]

    class Stopwatch(transformers.TrainerCallback):
        def on_train_begin(self, *args, **kwargs):
            self.started = now()

        def on_epoch_end(self, *args, **kwargs):
            self.seconds = now() - self.started

    def measure():
        with tempfile.TemporaryDirectory() as folder:
            settings = {"per_device_train_batch_size": data.batch_size, "num_train_epochs": 1, "bf16": bfloat16}
            settings |= {"save_strategy": "no", "disable_tqdm": True, "use_cpu": DEVICE == "cpu"}
            arguments = transformers.TrainingArguments(folder, **settings)
            trainer = transformers.Trainer(model, arguments, collator, rows, callbacks=[stopwatch := Stopwatch()])
            trainer.remove_callback(transformers.PrinterCallback)
            trainer.train()
        return stopwatch.seconds

    return measure


def _tagged_row(item):
    ids = item["windows"][0]
    labels = torch.full((len(ids),), -100).index_copy(0, torch.tensor(item["places"][0]), item["labels"])
    return {"input_ids": ids.tolist(), "labels": labels.tolist()}


def timm_loop():
    """A plain loop, with torchvision's transforms on each PIL image."""
    import timm
    from torchvision import transforms

    images, labels = workloads.image_task(BATCHES["image"])[1].dataset.tensors
    steps = [transforms.ToPILImage(), transforms.RandomResizedCrop(64, (0.7, 1)), transforms.RandomHorizontalFlip()]
    transform = transforms.Compose([*steps, transforms.ToTensor(), transforms.Normalize([0.5] * 3, [0.25] * 3)])
    model = timm.create_model("resnet18", num_classes=7).to(DEVICE)
    optimizer = torch.optim.AdamW(model.parameters())

    def epoch():
        for rows in torch.randperm(len(images)).split(128):
            batch = torch.stack([transform(images[row]) for row in rows]).to(DEVICE)
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(batch), labels[rows].to(DEVICE)).backward()
            optimizer.step()

    return timed(epoch)


def run(options):
    peers = {"Hugging Face Trainer, fp32": False}
    if workloads.PRECISION != "32-true":
        peers["Hugging Face Trainer, bf16"] = True
    tasks = (
        ("Text training, MiniLM", "googlenews-t", options.googlenews),
        ("Tagging training, 4 layers of BERT", "ctas", options.ctas),
    )
    for what, name, path in tasks:
        for against, bfloat16 in peers.items():
            with (
                in_own_process(our_recipe, name, path) as ours,
                in_own_process(hugging_face_trainer, name, path, bfloat16) as theirs,
            ):
                yield compare(f"{what}, {workloads.PRECISION}", against, ours, theirs, turns=5)
    with in_own_process(our_recipe, "image", None) as ours, in_own_process(timm_loop) as theirs:
        yield compare(
            f"Image training, ResNet-18 at 64 px, {workloads.PRECISION}", "a timm loop, fp32", ours, theirs, 5
        )
