"""Write docs/reference/api.md and commands.md from the docstrings and help texts.

python -m tools.reference
"""

import inspect
import re
from pathlib import Path

import click

import shardloader
from shardloader.cli import convert, main

FOLDER = Path(__file__).parents[1] / "docs" / "reference"
NOTICE = "<!-- Do not edit. `make reference` writes this page from the {}. -->"
GROUPS = {
    "Converting": ["convert", "remove"],
    "Datasets": ["ShardDataset", "RandomPatches", "GridPatches", "Slices", "Augment"],
    "Loading": ["ShardLoader", "for_accelerate", "for_nnunet", "patch_dataloader"],
    "Predicting": ["Stitcher", "save_nifti"],
    "Errors": ["ShardLoaderError", "SourceError", "FormatError", "StorageError", "WorkerError"],
}
API_INTRODUCTION = """\
Import every name from `shardloader`. [The ring](../ring.md) explains *arena* and *slot*."""
COMMANDS_INTRODUCTION = "Each command prints this help with `--help`."
# Other parts of the package call these. Users do not.
INTERNAL_MEMBERS = {"recipe", "snapshot", "steps"}
# The commands' page explains the keywords that these functions share with their command.
COMMAND_OF = {"convert": "convert-dataset", "remove": "shardloader remove"}
# In Python, these take another form of value or have another default.
UNLIKE_THEIR_FLAGS = {"output", "to", "fields", "roles", "segments", "split", "normalize", "jobs"}


def api_page():
    parts = ["# Python API", NOTICE.format("docstrings"), API_INTRODUCTION]
    shown = []  # A method that several classes inherit stands under the first of them.
    for title, names in GROUPS.items():
        parts.append(f"## {title}")
        for name in names:
            thing = getattr(shardloader, name)
            parts += [f"### {name}", *described(name, thing)]
            for member_name, member in members(thing).items():
                if member not in shown:
                    shown.append(member)
                    title = f"{name}.{member_name}"
                    parts += ["#### " + title.replace("__", r"\_\_"), *described(title, member)]
    return "\n\n".join(parts) + "\n"


def members(thing):
    """The public methods and properties of a class, those from our own base classes included."""
    found = {}
    for owner in thing.__mro__ if inspect.isclass(thing) else ():
        if not owner.__module__.startswith("shardloader"):
            continue
        for name in vars(owner):
            is_public = name == "__call__" or not name.startswith("_")
            member = getattr(thing, name, None)
            is_code = inspect.isroutine(member) or isinstance(member, property)
            if is_public and is_code and name not in INTERNAL_MEMBERS:
                found[name] = member
    return found


def parameters(thing):
    """None for what is not called: a property or an exception."""
    if isinstance(thing, property) or (inspect.isclass(thing) and issubclass(thing, Exception)):
        return None
    found = inspect.signature(thing).parameters.values()
    return [one.replace(annotation=one.empty) for one in found if one.name != "self"]


def sections(thing):
    """A docstring in Google's style, as {title: text}. The opening text has the title ""."""
    opening, *rest = re.split(r"^(\w+):\n", inspect.getdoc(thing) or "", flags=re.MULTILINE)
    titled = zip(rest[::2], rest[1::2], strict=True)
    return {"": opening.strip(), **{title: text.rstrip() for title, text in titled}}


def entries(section):
    """The lines `name: text` of a section, each with the lines that continue it."""
    pairs = re.findall(r"^ {4}\**(\w+): (.*(?:\n {8}.*)*)", section, re.MULTILINE)
    return {name: one_line(text) for name, text in pairs}


def described(name, thing):
    """Paragraphs of Markdown."""
    if (arguments := parameters(thing)) is not None:
        yield f"```text\n{call(name, arguments)}\n```"
    for title, text in sections(thing).items():
        if not title:
            yield text
        elif title == "Returns":
            yield f"**Returns:** {one_line(text)}"
        else:
            heading = {"Args": "argument", "Attributes": "attribute", "Raises": "raises"}[title]
            rows = entries(text)
            command = COMMAND_OF.get(name) if title == "Args" else None
            if command:
                flags = {option.name for option in options(commands()[command])}
                rows = {key: rows[key] for key in rows if key not in flags - UNLIKE_THEIR_FLAGS}
            yield table(heading, {f"`{key}`": text for key, text in rows.items()})
            if command:
                link = f"[`{command}`](commands.md#{command.replace(' ', '-')})"
                yield f"The other keywords are the flags of {link}, with `_` for `-`."


def call(name, arguments):
    """The signature, broken between arguments where it is long."""
    whole = name + str(inspect.Signature(arguments))
    if len(whole) <= 88:
        return whole
    lines = [""]
    for argument in re.split(r", (?=[\w*/]+(?:=|,|$))", whole[len(name) + 1 : -1]):
        if len(lines[-1]) + len(argument) > 82:
            lines.append("")
        lines[-1] += f"{argument}, "
    return "\n".join([f"{name}(", *(f"    {line.rstrip()}" for line in lines), ")"])


def commands():
    subcommands = sorted(main.main.commands.items())
    return {
        "convert-dataset": convert.main,
        "shardloader": main.main,
        **{f"shardloader {name}": command for name, command in subcommands},
    }


def options(command):
    return [one for one in command.params if isinstance(one, click.Option)]


def commands_page():
    parts = ["# Commands", NOTICE.format("help texts"), COMMANDS_INTRODUCTION]
    for name, command in commands().items():
        context = click.Context(command)
        usage = " ".join([name, *command.collect_usage_pieces(context)])
        parts += [f"## {name}", f"```text\n{usage}\n```", inspect.cleandoc(command.help)]
        records = [option.get_help_record(context) for option in options(command)]
        if rows := {f"`{flags}`": one_line(text) for flags, text in records}:
            parts.append(table("option", rows))
    return "\n\n".join(parts) + "\n"


def one_line(text):
    return " ".join(text.split())


def table(heading, rows):
    lines = [f"| {heading} | meaning |", "|---|---|"]
    for name, text in rows.items():
        # No way of writing a bar in a table's code works both on GitHub and in MkDocs.
        choices = re.sub(r"\[(.*\|.*)\]", lambda found: f"{{{found[1].replace('|', ',')}}}", name)
        lines.append(f"| {choices} | {text.replace('|', '&#124;')} |")
    return "\n".join(lines)


PAGES = {"api.md": api_page, "commands.md": commands_page}

if __name__ == "__main__":
    for file, page in PAGES.items():
        (FOLDER / file).write_text(page(), "utf-8", newline="\n")
