"""The generated reference is current, and leaves nothing out."""

import pytest

import shardloader
from tools import reference


def public_things():
    for name in shardloader.__all__:
        thing = getattr(shardloader, name)
        yield pytest.param(thing, id=name)
        for member_name, member in reference.members(thing).items():
            yield pytest.param(member, id=f"{name}.{member_name}")


@pytest.mark.parametrize("file", reference.PAGES)
def test_the_committed_page_is_current(file):
    committed = (reference.FOLDER / file).read_text("utf-8")
    assert committed == reference.PAGES[file](), "Run `make reference`."


def test_every_public_name_has_its_place():
    listed = [name for names in reference.GROUPS.values() for name in names]
    assert sorted(listed) == sorted(shardloader.__all__)


@pytest.mark.parametrize("thing", list(public_things()))
def test_a_docstring_explains_exactly_the_arguments(thing):
    sections = reference.sections(thing)
    assert sections[""]
    arguments = {parameter.name for parameter in reference.parameters(thing) or ()}
    assert set(reference.entries(sections.get("Args", ""))) == arguments


@pytest.mark.parametrize(("function", "command"), reference.COMMAND_OF.items())
def test_a_keyword_is_explained_on_one_of_the_two_pages(function, command):
    """The API's page sends its reader to the flags, which must have the keywords' names."""
    thing = getattr(shardloader, function)
    rows = "\n".join(reference.described(function, thing))
    flags = {flag for one in reference.options(reference.commands()[command]) for flag in one.opts}
    for name in (parameter.name for parameter in reference.parameters(thing)):
        flag = "--" + name.replace("_", "-")
        assert f"| `{name}` |" in rows or flags & {flag, flag.removesuffix("s")}


@pytest.mark.parametrize("name", reference.commands())
def test_every_flag_has_a_sentence_of_help(name):
    options = reference.options(reference.commands()[name])
    sentences = {one.opts[-1]: (one.help or "").partition("[default")[0].strip() for one in options}
    assert not [flag for flag, text in sentences.items() if " " not in text or text[-1] != "."]
