"""A Path or a BytesIO among a sample's values is a file, and is read as a tree's case would be."""

from __future__ import annotations

import io
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from shardloader.conversion.plan.parts import read_part
from shardloader.conversion.plan.recipes import ReadingRules, Recipe, write_recipe
from shardloader.conversion.preprocess.judge import array_in
from shardloader.conversion.run.task import Transform
from shardloader.errors import SourceError
from shardloader.roles.guess import how_to_state, lead_field
from shardloader.schema import Role
from shardloader.sources.formats import ArrayInfo, Header, Item, read_header
from shardloader.sources.formats.claims import unbacked_claims
from shardloader.sources.formats.single import item_for
from shardloader.sources.layouts.cases import Case

_FILE_TYPES = (Path, io.BytesIO)


def holds_files(sample: object) -> bool:
    """Whether it has fields, as a dict, a named tuple and a pair do, and one of them is a file."""
    if isinstance(sample, Mapping):
        return any(isinstance(value, _FILE_TYPES) for value in sample.values())
    if isinstance(sample, tuple) and (len(sample) == 2 or hasattr(sample, "_asdict")):
        return any(isinstance(value, _FILE_TYPES) for value in sample)
    return False


def as_dict(sample: object) -> dict[str, Any]:
    if isinstance(sample, Mapping):
        return dict(sample)
    if isinstance(sample, tuple) and hasattr(sample, "_asdict"):
        return dict(sample._asdict())
    if isinstance(sample, tuple) and len(sample) == 2:
        return {"image": sample[0], "label": sample[1]}
    raise SourceError(
        f"It is a {type(sample).__name__}, not a dict or an (image, label) pair. "
        "Pass a transform that returns a dict."
    )


@dataclass
class FileReader:
    """Reads the files of one sample, and keeps how it did so and what it has to warn of."""

    roles: Mapping[str, Role]
    max_bytes: int
    recipes: list[Recipe] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def read_early(self, sample: Any, transform: Transform | None) -> Any:
        """Before preprocessing. Files beside arrays are for the transform, if there is one."""
        if not holds_files(sample):
            return sample
        has_arrays = any(
            len(getattr(value, "shape", ())) > 1
            for name, value in as_dict(sample).items()
            if name != "affine"
        )
        return sample if transform is not None and has_arrays else self.read(sample)

    def read(self, given: Any) -> dict[str, Any]:
        """With arrays in place of its files. Raises SourceError, without naming the sample."""
        sample = as_dict(given)
        files = {name: value for name, value in sample.items() if isinstance(value, _FILE_TYPES)}
        items, headers, result = dict[str, Item](), dict[Item, Header](), dict(sample)
        with ExitStack() as stack:
            for name, file in files.items():
                with _blaming(name):
                    items[name] = stack.enter_context(item_for(file, f"<{name}>"))
                    headers[items[name]] = read_header(items[name], self.max_bytes)
            with _blaming(*files):
                recipe = self._recipe(sample, items, headers)
            for name in files:
                with _blaming(name):
                    arrays = read_part(name, recipe.parts[name][0], self.warnings)
                    if taken := arrays.keys() & sample.keys() - {name}:
                        raise SourceError(f"Its array {min(taken)!r} is a field too. Rename one.")
                if name not in arrays:
                    del result[name]
                result |= arrays
        self.recipes.append(recipe)
        affines = (header.affine for header in headers.values() if header.affine is not None)
        if (affine := recipe.constants.get("affine", next(affines, None))) is not None:
            result.setdefault("affine", affine)
        return result

    def _recipe(
        self, sample: Mapping[str, Any], items: dict[str, Item], headers: dict[Item, Header]
    ) -> Recipe:
        if claims := unbacked_claims(headers, {item: item.size for item in headers}):
            raise SourceError(next(iter(claims.values())))
        self.warnings += [text for header in headers.values() for text in header.warnings]
        to_rgb = {(n, 0) for n, item in items.items() if self._becomes_rgb(n, item, headers[item])}
        if any(header.kind == "volume" for header in headers.values()):
            for name, header in self._volume_in(sample).items():
                item = Item("array", name, Path(f"<{name}>"), ())
                items, headers = {name: item, **items}, {item: header, **headers}
        case = Case("", {name: [item] for name, item in items.items()})
        return write_recipe(case, headers, to_rgb, ReadingRules(self.roles), self.warnings)

    def _becomes_rgb(self, name: str, item: Item, header: Header) -> bool:
        """Each file decides alone, since nobody knows what the later samples will bring."""
        if not header.picture_mode or item.format == "tiff" or not lead_field([name], self.roles):
            return False
        is_8_bit = header.arrays["image"].dtype == np.uint8
        if is_8_bit and header.picture_mode in ("grey-alpha", "rgba"):
            self.warnings.append(
                f"Field {name!r} has pictures with an alpha channel, which is dropped. To keep "
                f"it, give them as arrays, or say {how_to_state(name, 'target')}."
            )
        return is_8_bit

    def _volume_in(self, sample: Mapping[str, Any]) -> dict[str, Header]:
        """The image, if it is an array with an affine already. The files must fit its grid."""
        if np.shape(sample.get("affine", ())) != (4, 4):
            return {}
        shapes = {name: getattr(value, "shape", ()) for name, value in sample.items()}
        able = [n for n in sample if len(shapes[n]) > 2 or isinstance(sample[n], _FILE_TYPES)]
        if not (name := lead_field(able, self.roles)) or not shapes[name]:
            return {}
        grid = ArrayInfo((1, *shapes[name][-3:]), np.dtype(np.uint8))
        return {name: Header("volume", {"image": grid}, array_in(sample, "affine"))}


@contextmanager
def _blaming(*names: str) -> Iterator[None]:
    try:
        yield
    except SourceError as error:
        fields = f"Field{'s' * (len(names) > 1)} {', '.join(map(repr, names))}"
        raise SourceError(f"{fields}: {error}") from error.__cause__
