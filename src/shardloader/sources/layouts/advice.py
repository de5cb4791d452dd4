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
from shardloader.sources.layouts.cases import Fields, SourceTree, folders_of, shared_start, stem_of


def best_flags(
    tree: SourceTree, candidates: Iterable[Mapping[str, str]], images: Collection[Item]
) -> str | None:
    """The first of the candidates that give the most whole cases, with only `images` as images.

    A candidate has one pattern for each field.
    """
    scores = {}
    for fields in candidates:
        listed = {name: [text] for name, text in fields.items()}
        try:
            layout = patterns.arrange(tree, listed)
        except (SourceError, ValueError):
            continue
        whole = sum(case.items.keys() == fields.keys() for case in layout.cases)
        is_sound = whole and all(case.first in images for case in layout.cases)
        if is_sound and not _singles_out_a_number(tree, fields["image"], images):
            scores[as_flags(listed)] = not layout.problems, whole
    return max(scores, key=scores.__getitem__, default=None)


def as_flags(fields: Fields) -> str:
    return " ".join(f"--field {n}={shlex.quote(text)}" for n, own in fields.items() for text in own)


def _singles_out_a_number(tree: SourceTree, pattern: str, images: Collection[Item]) -> bool:
    """Whether it has kept a long number of the example's, and so misses images with another."""
    exact, loose = map(patterns.compile_pattern, (pattern, re.sub(r"\d{3,}", "*", pattern)))
    names = (name for item in images for name in (tree.path_of(item), item.name))
    return exact != loose and any(loose.fullmatch(n) and not exact.fullmatch(n) for n in names)


def generalise(name: str, replacements: Mapping[str, str]) -> str:
    """A pattern from one file's name: wherever a key stands as a whole word, its value does."""
    literal = patterns.literal(name)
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
    stems = [re.split(r"(?=[-_. ])", stem_of(item)) for item in (image, mask)]
    ids += filter(None, ["".join(stems[0][: shared_start(stems)])])
    in_both = (name for name in chain if name in folders_of(mask))
    outer = {name: "{split}" if words.is_split_word(name) else "*" for name in in_both}
    paired = [
        {"image": generalise(name_of(image), replaced), MASK: generalise(name_of(mask), replaced)}
        for name_of in (tree.path_of, attrgetter("name"))  # The second takes any extension.
        for case_id in ids
        for replaced in ({case_id: "{id}"}, {**outer, case_id: "{id}"})
    ]
    alone = [{"image": fields["image"]} for fields in paired]
    return best_flags(tree, paired, images) or best_flags(tree, alone, images)
