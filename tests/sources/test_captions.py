import shutil

import pytest

from shardloader import SourceError, convert
from tests.conversion.trees import by_key, tree, without_spawning  # noqa: F401
from tests.sources.layout_checks import suggested_fields

CAPTION = {"caption": "{id}.txt"}


def captioned(root, names):
    for name in names.split():
        (tree(root, [f"{name}.png"]) / f"{name}.txt").write_text(f"photo {name}\n")
    return root


def captions(summary):
    return {key: sample["caption"] for key, sample in by_key(summary).items()}


def add_mark(sample):
    return sample | {"caption": sample["caption"] + "!"}


@pytest.mark.parametrize("fields", [CAPTION, {**CAPTION, "photo": "{id}.png"}])
def test_a_text_file_becomes_a_field_and_changes_no_other(run, root, fields):
    captioned(root, "a b")
    plain = run(fields={name: text for name, text in fields.items() if name != "caption"})
    summary = run(fields=fields)
    assert captions(summary) == {"a": "photo a", "b": "photo b"}
    assert summary.fields == {**plain.fields, "caption": summary.fields["caption"]}
    assert summary.ignored == []


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_a_caption_is_the_same_however_it_was_saved(run, root, encoding):
    (captioned(root, "a b c") / "a.txt").write_bytes("“Zoë”\r\nin Köln\r\n".encode(encoding))
    (root / "b.txt").write_text("007")
    (root / "c.txt").write_text("")
    assert captions(run(fields=CAPTION)) == {"a": "“Zoë”\nin Köln", "b": "007", "c": ""}


@pytest.mark.parametrize(
    ("names", "fields"),
    [("a b", {}), ("cat/1 cat/2 dog/1", {}), ("x_1 y_1", {"image": "{subject}_{id}.png"})],
)
def test_unused_captions_get_a_flag_that_works(run, root, caplog, names, fields):
    captioned(root, names)
    assert "caption" not in run(fields=fields).fields
    summary = run(fields=fields | suggested_fields(caplog.text))
    assert list(captions(summary).values()) == [f"photo {name}" for name in names.split()]


def test_a_readme_is_no_caption(run, root, caplog):
    (tree(root, "a.png b.png") / "README.txt").write_text("Photos")
    run()
    assert not caplog.messages
    with pytest.raises(SourceError, match=r"gives no sample a text.*README\.txt"):
        run(fields=CAPTION)


def test_a_sample_without_a_caption_does_not_get_its_namesakes(run, root, caplog):
    tree(captioned(root, "cat/1 dog/2"), "dog/1.png")
    run()
    assert "caption='**/{id}.txt' --on-error skip" in caplog.text
    with pytest.raises(SourceError, match=r"dog/1 has .*nothing that matches"):
        run(fields={"caption": "**/{id}.txt"})
    summary = run(fields={"caption": "**/{id}.txt"}, on_error="skip")
    assert captions(summary) == {"cat/1": "photo cat/1", "dog/2": "photo dog/2"}


def test_a_caption_that_is_no_text_is_refused(run, root):
    (captioned(root, "a b") / "a.txt").write_bytes(bytes(range(256)))
    with pytest.raises(SourceError, match=r"a\.txt cannot be read"):
        run(fields=CAPTION)


@pytest.mark.parametrize("transform", [None, add_mark])
def test_an_update_takes_new_captions_and_keeps_those_that_are_gone(root, tmp_path, transform):
    def update():
        options = {"fields": CAPTION, "transform": transform, "update": True, "jobs": 1}
        return convert(root, tmp_path / "out", **options)

    captioned(root, "a b")
    update()
    assert update().status == "unchanged"
    (root / "a.txt").write_text("a cat")
    update()
    shutil.rmtree(root)
    captioned(root, "c")
    mark = "!" if transform else ""
    expected = {"a": f"a cat{mark}", "b": f"photo b{mark}", "c": f"photo c{mark}"}
    assert captions(update()) == expected
    shutil.rmtree(root)
    assert update().status == "unchanged"


def test_an_update_adds_captions_to_stored_samples(root, tmp_path):
    convert(captioned(root, "a b c"), tmp_path / "out", jobs=1)
    for name in ("b.png", "c.png", "c.txt"):
        (root / name).unlink()
    summary = convert(root, tmp_path / "out", fields=CAPTION, update=True, jobs=1)
    assert captions(summary) == {"a": "photo a", "b": "photo b", "c": ""}
    assert summary.changes.redone == []
