"""The --field flags that messages suggest. Each is tried on the tree before it is offered."""

from __future__ import annotations

import re
import shlex
from collections.abc import Collection, Iterable, Mapping
from operator import attrgetter

from shardloader.errors import SourceError
from shardloader.roles.names import MASK
from shardloader.sources.formats import Item
from shardloader.sources.layouts import patterns, words
from shardloader.sources.layouts.cases import SourceTree, folders_of, shared_start, stem_of

Fields = Mapping[str, str]  # A pattern for each field.


def best_flags(
    tree: SourceTree, candidates: Iterable[Fields], images: Collection[Item]
) -> str | None:
    """The first of the candidates that give the most whole cases, with only `images` as images."""
    scores = {}
    for fields in candidates:
        try:
            layout = patterns.arrange(tree, {name: [text] for name, text in fields.items()})
        except (SourceError, ValueError):
            continue
        whole = sum(case.items.keys() == fields.keys() for case in layout.cases)
        if whole and all(case.first in images for case in layout.cases):
            flags = (f"--field {name}={shlex.quote(text)}" for name, text in fields.items())
            scores[" ".join(flags)] = not layout.problems, whole
    return max(scores, key=scores.__getitem__, default=None)


def generalise(name: str, replacements: Mapping[str, str]) -> str:
    """A pattern from one file's name: wherever a key stands as a whole word, its value does."""
    literal = re.sub(r"[{}*]", "?", name)
    texts = "|".join(map(re.escape, sorted(filter(None, replacements), key=len, reverse=True)))
    whole_word = rf"(?<![^\W_])(?:{texts})(?![^\W_])"
    return re.sub(whole_word, lambda match: replacements[match[0]], literal) if texts else literal


def flags_to_pair(
    tree: SourceTree, image: Item, mask: Item, images: Collection[Item]
) -> str | None:
    """Flags that pair `images` as `image` pairs with `mask`. Failing that, for images alone."""
    chain = folders_of(image)
    shared = chain[: shared_start([chain, folders_of(mask)])]
    ids = [*reversed(shared), words.role_of_file(stem_of(image)).case_id, stem_of(image)]
    ids = [case_id for case_id in dict.fromkeys(ids) if case_id][:4]
    outer = {name: "{split}" if words.is_split_word(name) else "*" for name in shared}
    paired = [
        {"image": generalise(name_of(image), replaced), MASK: generalise(name_of(mask), replaced)}
        for name_of in (tree.path_of, attrgetter("name"))  # The second takes any extension.
        for case_id in ids
        for replaced in ({case_id: "{id}"}, {**outer, case_id: "{id}"})
    ]
    alone = [{"image": fields["image"]} for fields in paired]
    return best_flags(tree, paired, images) or best_flags(tree, alone, images)
