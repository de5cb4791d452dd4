import io
import json
import subprocess
import sys
import tarfile
import warnings
import zipfile
from pathlib import Path

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_array_equal
from PIL import Image

from shardloader import RandomPatches, ShardDataset, SourceError, convert

CONVERTERS = Path(__file__).parents[2] / "converters"


def run(script, *arguments, cwd):
    command = [sys.executable, CONVERTERS / script, "out", *arguments]
    return subprocess.run(command, cwd=cwd, capture_output=True, text=True)


def write_scan(path, shape, **arrays):
    path.parent.mkdir(exist_ok=True)
    kspace = (np.arange(np.prod(shape)).reshape(shape) * (1 + 2j)).astype(np.complex64)
    with h5py.File(path, "w") as file:
        file.update({"kspace": kspace, "ismrmrd_header": "<xml/>", **arrays})
        file.attrs.update({"acquisition": "CORPD_FBK", "patient_id": "secret"})
    return kspace


@pytest.mark.parametrize("to", ["arrow", "hdf5"])
def test_fastmri_gives_a_sample_for_each_slice(tmp_path, to):
    write_scan(tmp_path / "a/file1.h5", (2, 4, 8, 6), reconstruction_rss=np.zeros((2, 5, 5), "f4"))
    wide = write_scan(
        tmp_path / "a/file2.h5", (3, 2, 8, 7), reconstruction_rss=np.ones((3, 5, 5), "f4")
    )
    write_scan(tmp_path / "b/file3.h5", (1, 8, 6), mask=np.array([0, 1, 1, 0, 0, 1], "f4"))
    done = run("fastmri.py", "train=a", "test=b", "--to", to, "--jobs", "2", cwd=tmp_path)
    assert done.stdout.strip() == "Wrote 6 slices to out", done.stderr

    last = ShardDataset(tmp_path / "out", split="train")[4]
    assert_array_equal(last.pop("kspace"), wide[2])
    assert_array_equal(last.pop("target"), np.ones((1, 5, 5)))
    assert last == {"key": "file2/2", "slice": 2, "acquisition": "CORPD_FBK"}
    held_out = ShardDataset(tmp_path / "out", split="test")[0]
    assert held_out["kspace"].shape == (1, 8, 6) and held_out["sampled"].sum() == 3
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        RandomPatches(ShardDataset(tmp_path / "out", split="train"), 4)[0]


def write_tar(path, files, mode="w:gz"):
    with tarfile.open(path, mode) as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return path


def png(value, mode="L", size=(8, 6)):
    file = io.BytesIO()
    Image.new("L", size, value).convert(mode).save(file, "PNG")
    return file.getvalue()


def contents(folder, split):
    """The first pixel and the class of each sample."""
    data = ShardDataset(folder, split=split)
    return [(one["image"][0, 0, 0], "label" in one and data.classes[one["label"]]) for one in data]


def test_webdataset_members_are_grouped_by_key_and_decoded(tmp_path):
    for index in range(2):
        picture = io.BytesIO()
        Image.new("L", (9, 5 + index), 50 + index).save(picture, "PNG")
        files = {"png": picture.getvalue(), "cls": b"%d\n" % index, "txt": "café".encode()}
        named = {f"./v1.0/s{index}.{extension}": data for extension, data in files.items()}
        write_tar(tmp_path / f"{index}.tar", {**named, "./v1.0/._s0.png": b"junk"})
    done = run("webdataset_tars.py", "0.tar", "1.tar", "--size", "4", cwd=tmp_path)
    assert done.stdout.strip() == "Wrote 2 samples to out", done.stderr
    sample = ShardDataset(tmp_path / "out")[1]
    assert_array_equal(sample.pop("image"), np.full((3, 4, 4), 51))
    assert sample == {"key": "v1.0/s1", "label": 1, "txt": "café"}


def test_a_broken_webdataset_member_is_named(tmp_path):
    write_tar(tmp_path / "a.tar", {"s0.jpg": b"not a picture"})
    done = run("webdataset_tars.py", "a.tar", cwd=tmp_path)
    assert done.returncode == 1 and "a.tar: s0.jpg" in done.stderr


def test_a_torch_dataset_of_tuples_gets_named_fields(tmp_path):
    (tmp_path / "mine.py").write_text(
        "import torch\n"
        "def make():\n"
        "    x = torch.arange(12.0).reshape(4, 3)\n"
        "    return torch.utils.data.TensorDataset(x, x.sum(1), torch.arange(4))\n"
    )
    done = run("torch_dataset.py", "mine:make", "--fields", "x", "total", "n", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    sample = ShardDataset(tmp_path / "out")[3]
    assert (sample["x"].tolist(), sample["total"], sample["n"]) == ([9, 10, 11], 30, 3)


@pytest.mark.parametrize("name", ["pets.tar.gz", "pets.zip"])
def test_an_archives_folders_give_splits_and_classes(tmp_path, name):
    files = {"train/dog/a.png": png(1), "val/dog/a.png": png(2), "train/cat/b.PNG": png(3, "RGB")}
    files |= {"test/c.png": png(4), "train/cat/._b.png": b"junk", "README": b"words"}
    files = {f"pets/{path}": data for path, data in files.items()}
    if name.endswith(".zip"):
        with zipfile.ZipFile(tmp_path / name, "w") as archive:
            for path, data in files.items():
                archive.writestr(path, data)
    else:
        write_tar(tmp_path / name, files)
    done = run("archives.py", name, "--compress", cwd=tmp_path)
    assert done.stdout == "Wrote 4 samples of 2 classes to out\nSplits: train, val, test\n", (
        done.stderr
    )
    assert contents(tmp_path / "out", "train") == [(1, "dog"), (3, "cat")]
    assert contents(tmp_path / "out", "val") == [(2, "dog")]
    assert contents(tmp_path / "out", "test") == [(4, False)]


def test_imagenets_inner_tars_are_classes_and_a_bad_picture_is_named(tmp_path):
    inner = {
        "n02.tar": {"a.JPEG": png(1), "b.JPEG": png(2)[:50]},
        "n01.tar": {"c.JPEG": png(3, "RGB")},
    }
    tars = {n: write_tar(tmp_path / n, files, "w").read_bytes() for n, files in inner.items()}
    write_tar(tmp_path / "all.tar", tars, "w")
    assert "all.tar: n02/b.JPEG" in run("archives.py", "train=all.tar", cwd=tmp_path).stderr
    done = run("archives.py", "train=all.tar", "--on-error", "skip", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert contents(tmp_path / "out", "train") == [(1, "n02"), (3, "n01")]


@pytest.mark.parametrize("name", ["data/{}-00000-of-00001.parquet", "{}/data-00000-of-00001.arrow"])
def test_a_hugging_face_dataset_keeps_its_splits_and_class_names(tmp_path, name):
    features = {"image": {"_type": "Image"}, "kind": {"names": ["z", "a"], "_type": "ClassLabel"}}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    for split, labels in {"train": [1, 0], "test": [-1]}.items():
        rows = [{"image": {"bytes": png(5 + n), "path": None}, "kind": n} for n in labels]
        rows = [row | {"tags": ["x"] * index} for index, row in enumerate(rows)]
        table = pa.Table.from_pylist(rows).replace_schema_metadata(metadata)
        path = tmp_path / "hub" / name.format(split)
        path.parent.mkdir(parents=True, exist_ok=True)
        make = pq.ParquetWriter if path.suffix == ".parquet" else pa.ipc.new_stream
        with make(str(path), table.schema) as writer:
            writer.write_table(table)
    done = run("hugging_face.py", "hub", "--compress", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert contents(tmp_path / "out", "train") == [(6, "a"), (5, "z")]
    assert [one["tags"] for one in ShardDataset(tmp_path / "out", split="train")] == ["[]", '["x"]']
    assert contents(tmp_path / "out", "test") == [(4, False)]


def write_pictures(path, folders):
    write_tar(path, {f"{folder}/a.png": png(n) for n, folder in enumerate(folders.split())})


@pytest.mark.parametrize(
    ("folders", "expected"),
    [
        ("Training/a Training/b Testing/b", {"training": "a b", "testing": "b"}),
        ("x_train/x_train/a x_train/x_train/b x_val/x_val/b", {"train": "a b", "val": "b"}),
        ("train_data/dev/a train_data/dev/b train_data/eval/a", {"dev": "a b", "eval": "a"}),
        ("cat/train dog/train cat/test dog/test", {"train": "cat dog", "test": "cat dog"}),
        ("ds/cat/images ds/dog/images", {None: "cat dog"}),
        ("train truck test_tube", {None: "train truck test_tube"}),
        ("train/train train/truck val/train", {"train": "train truck", "val": "train"}),
    ],
)
def test_an_archives_class_is_where_its_folders_first_differ(tmp_path, folders, expected):
    write_pictures(tmp_path / "a.tar", folders)
    done = run("archives.py", "a.tar", cwd=tmp_path)
    assert f"Splits: {', '.join(filter(None, expected)) or 'none'}\n" in done.stdout, done.stderr
    for split, classes in expected.items():
        assert [name for _, name in contents(tmp_path / "out", split or "all")] == classes.split()


def test_each_class_may_have_its_own_archive(tmp_path):
    for name in "ab":
        write_pictures(tmp_path / f"{name}.tar", f"ds/{name}/images")
    run("archives.py", "a.tar", "b.tar", cwd=tmp_path)
    assert contents(tmp_path / "out", "all") == [(0, "a"), (0, "b")]


def write_parquets(folder, names):
    folder.mkdir()
    for number, name in enumerate(names.split()):
        picture = {"bytes": png(number), "path": None}
        row = {"image": picture, "objects": {"bbox": [[1.0, 2.0, 5.0, 5.0]]}}
        pq.write_table(pa.Table.from_pylist([row]), folder / f"{name}.parquet")


def test_the_names_of_parquet_files_give_splits(tmp_path):
    write_parquets(tmp_path / "hub", "dev mnist_test test_hard-00000-of-00001 train")
    done = run("hugging_face.py", "hub", cwd=tmp_path)
    assert "Splits: dev, test, test_hard, train\n" in done.stdout, done.stderr
    for number, split in enumerate(["dev", "test", "test_hard", "train"]):
        assert contents(tmp_path / "out", split) == [(number, False)]


def test_files_without_a_split_are_refused_beside_files_with_one(tmp_path):
    write_pictures(tmp_path / "a.tar", "Training/a Training/b more/a")
    write_parquets(tmp_path / "hub", "train more")
    for done in (
        run("archives.py", "a.tar", cwd=tmp_path),
        run("hugging_face.py", "hub", cwd=tmp_path),
    ):
        assert done.returncode == 2 and "more" in done.stderr and "no split" in done.stderr
    assert not (tmp_path / "out").exists()


def test_a_hugging_face_field_takes_a_role(tmp_path):
    write_parquets(tmp_path / "hub", "all")
    done = run("hugging_face.py", "hub", "--role", "objects_bbox=xywh", cwd=tmp_path)
    assert done.returncode == 1 and "unknown" in done.stderr and "Traceback" not in done.stderr
    run("hugging_face.py", "hub", "--role", "objects_bbox=xyxy", "--size", "24", cwd=tmp_path)
    sample = ShardDataset(tmp_path / "out", split="train")[0]
    assert sample["objects_bbox"].tolist() == [[3, 8, 15, 20]]


@pytest.mark.parametrize(
    "script", ["archives.py", "webdataset_tars.py", "hugging_face.py", "coco.py"]
)
def test_the_advice_to_overwrite_can_be_taken(tmp_path, script):
    write_pictures(tmp_path / "a.tar", "a b")
    write_parquets(tmp_path / "hub", "train")
    sources = {"hugging_face.py": ["hub"], "coco.py": write_coco(tmp_path / "in")}
    source = sources.get(script, ["a.tar"])
    convert([{"x": 1}], tmp_path / "out")
    done = run(script, *source, cwd=tmp_path)
    assert done.returncode == 1 and "--overwrite" in done.stderr and "Traceback" not in done.stderr
    assert run(script, *source, "--overwrite", cwd=tmp_path).returncode == 0


def test_a_bad_picture_ends_with_the_message_alone(tmp_path):
    write_tar(tmp_path / "a.tar", {"cat/0.jpg": png(1), "dog/0.jpg": b"junk"})
    done = run("archives.py", "a.tar", cwd=tmp_path)
    assert done.returncode == 1 and "dog/0.jpg" in done.stderr and "Traceback" not in done.stderr


def write_coco(folder, **changes):
    folder.mkdir()
    for name in "ab":
        (folder / f"{name}.png").write_bytes(png(9))
    document = {
        "images": [
            {"id": id, "file_name": name, "width": 8, "height": 6}
            for id, name in [(5, "a.png"), (3, "b.png")]
        ],
        "annotations": [
            {"image_id": 3, "category_id": 90, "bbox": [1, 2, 4, 3], "iscrowd": 1},
            {"image_id": 3, "category_id": 7, "bbox": [0, 0, 8, 6]},
        ],
        "categories": [{"id": 90, "name": "brush"}, {"id": 7, "name": "train"}],
    }
    (folder / "instances.json").write_text(json.dumps(document | changes))
    return "--split", "val", folder / "instances.json", folder


def test_cocos_boxes_follow_their_picture(tmp_path):
    done = run("coco.py", *write_coco(tmp_path / "in"), "--size", "24", cwd=tmp_path)
    assert (done.returncode, done.stderr) == (0, "")
    data = ShardDataset(tmp_path / "out")
    assert data[0]["boxes"].shape == (0, 4) and data[0]["labels"].shape == (0,)
    assert data[1]["boxes"].tolist() == [[3, 8, 15, 20], [0, 0, 24, 24]]
    assert [data.classes[label] for label in data[1]["labels"]] == ["brush", "train"]
    assert data[1]["iscrowd"].tolist() == [True, False]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"categories": []}, "lacks the entry or id 90"),
        ({"images": [{"id": 3, "file_name": "b.png", "width": 6, "height": 8}]}, "are for (6, 8)"),
    ],
)
def test_coco_that_contradicts_itself_is_refused(tmp_path, changes, message):
    assert message in run("coco.py", *write_coco(tmp_path / "in", **changes), cwd=tmp_path).stderr


def test_conversion_points_to_the_script_for_what_it_cannot_read(tmp_path):
    write_coco(folder := tmp_path / "in")
    write_tar(folder / "more.tar", {})
    pq.write_table(pa.table({"a": [1]}), folder / "more.parquet")
    ignored = dict(convert(folder, tmp_path / "out", dry_run=True, jobs=1).ignored)
    scripts = {"instances.json": "coco", "more.tar": "archives", "more.parquet": "hugging_face"}
    for name, script in scripts.items():
        assert (CONVERTERS / f"{script}.py").exists()
        assert f"converters/{script}.py" in ignored[folder / name]
        with pytest.raises(SourceError, match=f"converters/{script}.py"):
            convert(folder / name, tmp_path / "out")
