import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from lightning_imbalance import ImageDataModule, ImbalanceError
from lightning_imbalance.data.readers.image_files import decode_image
from tests import tiny


def sizes(data):
    return [len(data.dataset(split)) for split in ("train", "val", "test")]


def everything(data):
    return next(iter(torch.utils.data.DataLoader(data.dataset("train"), 999)))


@pytest.mark.parametrize("channels", [1, 3])
def test_npz(channels):
    data = ImageDataModule(tiny.write_npz("a.npz", channels=channels))
    batch, saved = everything(data), np.load("a.npz")
    assert sizes(data) == [64, 13, 17] and data.class_names == ["0", "1", "2"]
    assert batch["images"].dtype == torch.uint8 and batch["images"].shape == (64, channels, 16, 16)
    assert np.array_equal(batch["images"].permute(0, 2, 3, 1).squeeze(), saved["train_images"])
    assert np.array_equal(batch["labels"], saved["train_labels"][:, 0])


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"train_images": np.zeros((4, 28, 28, 28), np.uint8)}, "3D volumes"),
        ({"train_images": np.zeros((4, 8, 8))}, "float64.*uint8"),
        ({"train_labels": np.eye(4) / 2}, "zeros and ones"),
        ({"train_labels": np.array([0, 1, 0, {}], dtype=object)}, "need pickle"),
        ({"train_labels": np.arange(3)}, "3 rows for 4 images"),
        ({"val_images": np.zeros((4, 8, 8), np.uint8)}, "lacks the array.*val_labels"),
    ],
)
def test_a_bad_npz_is_named_with_the_cause(arrays, message):
    np.savez("bad.npz", **{"train_images": np.zeros((4, 8, 8), np.uint8), "train_labels": np.arange(4) % 2, **arrays})
    with pytest.raises(ImbalanceError, match=rf"bad\.npz.*{message}"):
        ImageDataModule("bad.npz").read_rows()


def test_a_truncated_npz():
    path = tiny.write_npz("cut.npz")
    path.write_bytes(path.read_bytes()[:2000])
    with pytest.raises(ImbalanceError, match=r"cut\.npz is not a readable npz"):
        ImageDataModule(path).read_rows()


def test_class_folders_with_clutter():
    root = tiny.write_class_folders("pets")
    for name in (".DS_Store", "cat/._1.png", "__MACOSX/cat/1.png", "cat/Thumbs.db", "dog/notes.txt"):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text("clutter")
    (root / "owl/barn").mkdir()
    Image.new("RGB", (30, 50)).save(root / "owl/barn/LARGE.JPG")
    data = ImageDataModule(root, image_size=12)
    assert data.class_names == ["cat", "dog", "owl"] and sum(sizes(data)) == 37
    assert everything(data)["images"].shape[1:] == (3, 12, 12)


def test_split_folders_and_a_class_called_train():
    for seed, split in enumerate(["train", "Valid", "test"]):
        tiny.write_class_folders(f"pets/{split}", (6 - seed, 3, 2), seed)
    assert sizes(ImageDataModule("pets", image_size=8)) == [11, 10, 9]
    Path("pets/test/cat").rename("pets/test/train")
    assert ImageDataModule("pets/test").class_names == ["dog", "owl", "train"]


def test_a_large_folder_streams_the_same_pixels():
    root = tiny.write_class_folders("pets")
    cached, streamed = (ImageDataModule(root, image_size=8, cache_gigabytes=limit) for limit in (1, 0))
    assert torch.equal(everything(cached)["images"], everything(streamed)["images"])
    shutil.rmtree(root)
    everything(cached)
    with pytest.raises(ImbalanceError, match="cannot be read"):
        everything(streamed)


@pytest.mark.parametrize("limit", [1, 0])
@pytest.mark.parametrize("keep", [0, 200])
def test_a_corrupt_image_is_named(limit, keep):
    path = next((tiny.write_class_folders("pets") / "cat").iterdir())
    path.write_bytes(path.read_bytes()[:keep])
    with pytest.raises(ImbalanceError, match=f"cat.{path.name} cannot be read as an image"):
        everything(ImageDataModule("pets", image_size=8, cache_gigabytes=limit, test_fraction=0, val_fraction=0))


def test_an_empty_class_folder_is_named():
    (tiny.write_class_folders("pets") / "yak").mkdir()
    with pytest.raises(ImbalanceError, match="yak holds no images"):
        ImageDataModule("pets").read_rows()


def test_modes_of_one_image():
    grey = np.arange(256, dtype=np.uint8).reshape(16, 16)
    image, exif = Image.fromarray(grey), Image.Exif()
    exif[0x0112] = 6  # shown turned clockwise
    image.rotate(90).save("turned.png", exif=exif)
    Image.fromarray(grey.astype(np.uint16) * 257).save("deep.png")
    for mode in ("L", "RGB", "RGBA", "P", "LA"):
        image.convert(mode).save(f"{mode}.png")
    image.convert("CMYK").save("CMYK.tiff")
    for path in [*Path().glob("*.png"), "CMYK.tiff"]:
        assert np.array_equal(decode_image(str(path), 16), np.stack([grey] * 3, axis=2)), path


def test_a_table_of_paths_with_groups():
    files = sorted(tiny.write_class_folders("study/pets").glob("*/*"))
    rows = [
        (f"pets\\{file.parent.name}\\{file.name}", file.parent.name, index // 2) for index, file in enumerate(files)
    ]
    table = tiny.write_table("study/labels.csv", rows, ("Filename", "Label", "patient"))
    data = ImageDataModule(table, group_column="patient", image_size=8)
    assert sum(sizes(data)) == 36 and data.rows.groupby("group")["split"].nunique().max() == 1
    files[2].unlink()
    with pytest.raises(ImbalanceError, match=rf"labels\.csv, line 4: there is no file .*{files[2].name}"):
        ImageDataModule(table).read_rows()


def test_the_groups_of_an_npz_are_checked(said):
    counts = {"train": 64, "val": 13, "test": 17}
    rows = [(split, i, f"lesion {i}" if i < 3 else f"{split} {i}") for split in counts for i in range(counts[split])]
    groups = {
        "groups_path": tiny.write_table("groups.csv", rows, ("split", "index", "lesion")),
        "group_column": "lesion",
    }
    assert sizes(ImageDataModule(tiny.write_npz("a.npz"), **groups)) == [61, 10, 17]
    assert "share a group with an earlier split" in said()
    assert ImageDataModule("a.npz", resplit=True, **groups).rows.groupby("group")["split"].nunique().max() == 1
    with pytest.raises(ImbalanceError, match="no column 'lesion'"):
        ImageDataModule("a.npz", group_column="lesion").read_rows()


def test_medmnist_takes_its_names_and_leaves_the_users_file(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    Path(".medmnist").mkdir()
    path = tiny.write_npz(".medmnist/dermamnist_64.npz")  # its checksum is not the official one
    before = path.read_bytes()
    data = ImageDataModule(dataset="dermamnist", medmnist_size=64)
    assert data.class_names[1] == "basal cell carcinoma" and sizes(data) == [64, 13, 17]
    assert "693 of its 2,005 test images" in data.notes[0]
    assert path.read_bytes() == before


def test_a_failed_medmnist_download_is_not_kept(monkeypatch, tmp_path):
    import medmnist

    monkeypatch.setenv("HOME", str(tmp_path))
    source = tiny.write_npz(tmp_path / "source.npz")
    monkeypatch.setitem(medmnist.INFO["bloodmnist"], "url_128", source.as_uri())
    with pytest.raises(ImbalanceError, match="Could not download"):  # the checksum differs
        ImageDataModule(dataset="bloodmnist", medmnist_size=128).read_rows()
    assert not list(Path("cache").rglob("*.npz"))


@pytest.mark.parametrize(("name", "message"), [("organmnist3d", "3D"), ("mnist", "no set")])
def test_medmnist_sets_that_do_not_fit(name, message):
    with pytest.raises(ImbalanceError, match=message):
        ImageDataModule(dataset=name).read_rows()


def test_a_hugging_face_set_cut_to_a_long_tail():
    import datasets

    Path("hub").mkdir()
    names = {
        "fine_label": datasets.ClassLabel(names=["zebra", "ant", "moth"]),
        "coarse_label": datasets.ClassLabel(names=["x"]),
    }
    for split, count in {"train": 40, "test": 5}.items():
        images, labels = tiny.pictures((count,) * 3)
        columns = {
            "img": list(map(Image.fromarray, images)),
            "fine_label": labels[:, 0],
            "coarse_label": [0] * len(labels),
        }
        datasets.Dataset.from_dict(columns, datasets.Features(img=datasets.Image(), **names)).to_parquet(
            f"hub/{split}.parquet"
        )
    data = ImageDataModule(
        dataset="hub", label_column="fine_label", imbalance_factor=4, val_fraction=0.2, image_size=16
    )
    batch = everything(data)
    assert data.class_names == ["zebra", "ant", "moth"] and sizes(data) == [56, 14, 15]
    assert batch["labels"].bincount().tolist() == [32, 16, 8]
    assert torch.equal(batch["images"].amax((1, 2, 3)) // 80, batch["labels"])
