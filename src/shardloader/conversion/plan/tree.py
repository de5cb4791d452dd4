"""A folder of files as a source. It is planned from its headers alone, in four stages.

1. `_arrange` has the layout group the files into cases, along with the stored files that are gone.
2. `_describe` gives each case its label, subject and recipe, and refuses those that cannot be used.
3. `_cohort` reconciles them with the stored samples, and deals the splits and folds.
4. `_plan` settles the types, and cuts what must be written into shards.
"""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from shardloader.cohort import cells, subjects
from shardloader.cohort.cells import COHORT_COLUMNS, ITEMS, SAMPLE_HASH, SUBJECT_IDS, Row
from shardloader.cohort.cohort import Cohort
from shardloader.cohort.reconcile import Found, Stored, reconcile, unpaired
from shardloader.conversion.messages import refusal, warn
from shardloader.conversion.plan import (
    field_sets,
    fitting,
    labels,
    leak_advice,
    predict,
    stages,
    tree_samples,
)
from shardloader.conversion.plan.grids import on_one_grid
from shardloader.conversion.plan.hashes import digest, transform_digest
from shardloader.conversion.plan.headers import Probe, survey
from shardloader.conversion.plan.meaning import finisher_for, require_roles_to_fit
from shardloader.conversion.plan.plan import CASE, ConversionPlan, Outcome, split_order
from shardloader.conversion.plan.recipes import ReadingRules, Recipe
from shardloader.conversion.plan.stored_files import StoredFiles, record_of
from shardloader.conversion.plan.tree_recipes import leftovers, write_recipes
from shardloader.conversion.plan.tree_shards import cut_shards
from shardloader.conversion.plan.update_checks import check_update
from shardloader.conversion.preprocess.finishing import Finisher
from shardloader.conversion.previous_version import Previous
from shardloader.conversion.run.pool import TaskPool
from shardloader.conversion.settings import ConversionSettings
from shardloader.conversion.write.folder import is_output
from shardloader.errors import SourceError
from shardloader.garbage import without_collections
from shardloader.machine import available_memory
from shardloader.roles.names import IMAGE, without_texts
from shardloader.schema import Field
from shardloader.shards.settling import hints_in
from shardloader.shards.table import STORED_ROW
from shardloader.sources.formats import Item
from shardloader.sources.layouts import captions
from shardloader.sources.layouts.cases import Case, Layout, Problem, SourceTree, annotations_in
from shardloader.sources.listing import some
from shardloader.sources.structures.hints import without_segments
from shardloader.sources.structures.masks import with_segments


@dataclass(frozen=True)
class TreeSource:
    """Without `reads_voxels`, as in a dry run, nothing is measured that needs them.

    With `may_shrink_pool`, fewer workers run if their samples would not fit in memory.
    """

    root: Path
    settings: ConversionSettings
    pool: TaskPool
    max_bytes: int
    reads_voxels: bool
    may_shrink_pool: bool

    @property
    def path(self) -> str:
        return str(self.root)

    def plan(self, previous: Previous) -> ConversionPlan:
        with without_collections():  # They would take a fifth of the planning time.
            plan = _Planner(self, previous).plan()
        if self.may_shrink_pool:
            # A worker holds a sample as stored, decoded, and in C order.
            fitting_jobs = available_memory() // (3 * plan.largest_sample + 1)
            self.pool.jobs = min(self.pool.jobs, max(fitting_jobs, 1))
        return plan

    def outcome(
        self,
        plan: ConversionPlan,
        previous: Previous,
        written: pa.Table,
        names: Collection[str],
        has_failures: bool,
    ) -> Outcome:
        assert plan.cohort is not None
        by_name = {}
        for number, row in enumerate(cells.rows_of(written), previous.first_row):
            by_name[row.pop(CASE)] = row | {STORED_ROW: np.int64(number)}
        rows, changes = plan.cohort.outcome(by_name)
        return Outcome(cells.table_of(rows), changes, plan.cohort.leaving)


class _Planner:
    """Each stage fills in some attributes for the later ones. The dicts go by a case's key."""

    # From `_arrange`:
    _tree: SourceTree
    _stored: list[Stored]
    # From `_describe`:
    _found: dict[str, Found]  # Every case, usable or not.
    _cases: dict[str, Case]  # The usable ones.
    _recipes: dict[str, Recipe]  # For those of them whose files are known.
    _shapes: dict[str, dict[str, Field]]  # The fields that each will have.
    _old_rows: dict[str, Row]  # The stored rows of cases that have lost files.
    _unjoined: set[str]  # Those among them that the table of labels lacks.
    _table: Path | None  # That table.
    _constants: dict[str, Row]  # The cells that are fields of the sample.
    _steering: dict[str, Row]  # The cells that serve only --stratify.
    _classes: list[str]
    _described: dict[str, Any]  # For the manifest's `source`.
    _finisher: Finisher

    def __init__(self, source: TreeSource, previous: Previous) -> None:
        self._source, self._previous = source, previous
        self._root, self._settings = source.root, source.settings
        self._layout = Layout(source.settings.layout)
        self._stored_files = StoredFiles(source.root, previous.rows)
        known = self._stored_files.probes if previous.has_our_headers else {}
        tags = source.settings.dicom_tags
        self._survey = survey(self._root, source.pool, is_output, source.max_bytes, tags, known)
        self._probes = {i: p for i, p in self._survey.probes.items() if isinstance(p, Probe)}

    def plan(self) -> ConversionPlan:
        try:
            self._arrange()
            self._describe()
            cohort = self._cohort()
            plan = self._plan(cohort)
        except SourceError as error:
            if not (problems := self._problems()):
                raise
            others = refusal(problems, "Only headers were read so far.")
            raise SourceError(f"{error}\nAlso {others}") from error
        finally:
            warn(self._layout.warnings)
        if kept := self._previous.kept:
            check_update(kept, plan, cohort, self._settings)
        elif plan.forecast and self._settings.transform is None:
            require_roles_to_fit(self._settings, plan.forecast)
        return plan

    def _arrange(self) -> None:
        present, settings, previous = self._survey.items, self._settings, self._previous
        if not present and not (previous.mode == "update" and previous.is_asked_for):
            raise self._survey.nothing_found(self._root)
        missing = self._stored_files.missing(present, self._probes, settings.dicom_tags)
        self._stored = previous.described(self._stored_files.stored(present, self._probes))
        gone = missing if previous.mode == "update" else {}
        self._probes |= gone
        self._tree = tree = SourceTree(
            self._root,
            sorted([*present, *gone], key=lambda item: (item.name, item.path.name)),
            self._share_a_grid,
            {item: probe.header for item, probe in self._probes.items()},
            settings.missing_modality == "zeros",
            settings.roles,
            previous.layout._replace(structure_files=self._stored_files.structure_files),
            resamples=bool(settings.resample_to),
        )
        fields = without_texts(settings.fields)
        if tree.items and settings.segments:
            self._layout = with_segments(tree, settings.layout, fields, settings.segments)
        elif tree.items:
            self._layout = without_segments(tree, settings.layout, fields)

    def _share_a_grid(self, items: Sequence[Item]) -> bool:
        return on_one_grid([self._probes[item].header for item in items if item in self._probes])

    def _describe(self) -> None:
        layout, previous = self._layout, self._previous
        self._found = {case.key: tree_samples.found_in(case, self._probes) for case in layout.cases}
        self._old_rows = {
            case.key: self._stored_files.row_of[item]
            for case in layout.cases
            for item in case.all_items
            if not item.files
        }
        self._add_stand_ins()
        cases = list(layout.cases)
        self._join_table()
        known_ids = previous.hidden_subject_ids()
        warnings = layout.warnings if self._settings.deals else []
        tree_samples.identify(
            cases, self._found, self._old_rows, known_ids, previous.withdrawn, warnings
        )
        self._leave_out_withdrawn(cases)
        self._write_recipes()

    def _join_table(self) -> None:
        """A stored sample needs no row in the table. If it has none, it keeps its cells."""
        layout, old_rows = self._layout, self._old_rows
        cases, earlier = list(layout.cases), len(layout.problems)
        had_table = "table" in self._previous.source_with({})
        self._table, self._steering = labels.join_table(
            self._root, layout, self._settings, had_table=had_table
        )
        # A transform's samples keep no plain copy of their texts.
        stored = {key: {} for key in old_rows} if self._settings.transform else old_rows
        others = [path for path, _ in self._survey.ignored]
        texts = captions.attach(self._tree, layout, self._settings.fields, others, stored)
        self._survey.ignored = [entry for entry in self._survey.ignored if entry[0] not in texts]
        joined = {case.key for case in layout.cases}
        self._unjoined = {
            case.key
            for case in cases
            if case.key in old_rows
            and (case.key not in joined or (case.label is None and "label" in old_rows[case.key]))
        }
        layout.problems[earlier:] = [p for p in layout.problems[earlier:] if p.key not in old_rows]
        layout.cases = [case for case in cases if case.key in joined or case.key in self._unjoined]

    def _leave_out_withdrawn(self, cases: Sequence[Case]) -> None:
        """Not even their faults are reported, since the manifest would name them."""
        layout = self._layout
        withdrawn = {key for key, one in self._found.items() if one.is_withdrawn}
        layout.cases = [case for case in layout.cases if case.key not in withdrawn]
        layout.problems = [problem for problem in layout.problems if problem.key not in withdrawn]
        items = (item for case in cases if case.key in withdrawn for item in case.all_items)
        layout.ignored += [(item.path, "removed earlier") for item in items if item.files]

    def _add_stand_ins(self) -> None:
        """Cases for the stored samples that are gone, and whose files were never recorded."""
        if self._previous.mode != "update":
            return
        for old in unpaired(self._stored, list(self._found.values())):
            if ITEMS not in old.row and "key" in old.row and old.row["key"] not in self._found:
                case, self._found[old.row["key"]] = tree_samples.stand_in(self._root, old.row)
                self._layout.cases.append(case)
                self._old_rows[case.key] = old.row

    def _write_recipes(self) -> None:
        layout, settings, previous = self._layout, self._settings, self._previous
        # Where patterns name the channels, the layout has only the patterns.
        channels = hints_in(settings.to_json(), {"channels": layout.channels}).channels[IMAGE]
        rules = ReadingRules(settings.roles, settings.segments, settings.resample_to, channels)
        recipes = write_recipes(layout, self._probes, rules, self._source.max_bytes)
        # Where no file is known, a recipe only carries the table's cells.
        blanks = {c.key: Recipe(c.key, "array") for c in layout.cases if c.first.format == "gone"}
        known = previous.known_classes(settings, {case.label for case in layout.cases})
        self._classes = labels.add_labels(layout, recipes | blanks, self._table, known)
        self._constants = {
            k: tree_samples.table_constants(one) for k, one in (recipes | blanks).items()
        }
        self._settle(recipes)
        self._shapes = predict.sample_fields(layout, recipes, self._finisher)
        usable = [case for case in layout.cases if case.key in self._shapes or case.key in blanks]
        layout.cases = [c for c in usable if c.key in recipes and c.key not in self._unjoined]
        apart = [c for c in usable if c.key in blanks or c.key in self._unjoined]
        field_sets.separate(layout, recipes, annotations_in(settings.roles) | {"label"})
        self._cases = {case.key: case for case in [*layout.cases, *apart]}
        self._recipes = {key: recipes[key] for key in self._cases if key in recipes}

    def _settle(self, recipes: Mapping[str, Recipe]) -> None:
        """What the manifest will say about the source, and how each sample is finished."""
        layout, settings, previous = self._layout, self._settings, self._previous
        found = {
            "layout": layout.name,
            "channels": layout.channels,
            "mask_classes": layout.mask_classes,
            "bare_arrays": all(one.kind == "array" for one in recipes.values()),
        }
        self._described = previous.source_with(found if recipes else {})
        hints = hints_in(settings.to_json(), self._described)
        first = next(iter(recipes.values())).parts if recipes else {}
        channels = {n: self._probes[parts[0].item].header.channels for n, parts in first.items()}
        channels |= {name: own for name, own in hints.channels.items() if own}
        finisher = finisher_for(replace(hints, channels=channels), settings.like, previous.fields)
        steps, self._described["stages"] = stages.continued(
            settings.preprocess, settings.stages, previous, []
        )
        self._finisher = replace(finisher, steps=steps, max_bytes=self._source.max_bytes)

    def _cohort(self) -> Cohort:
        previous, settings = self._previous, self._settings
        code = transform_digest(settings.transform)
        found = [one for one in self._found.values() if one.name in self._cases or one.is_withdrawn]
        for one in found:
            if not one.is_withdrawn:
                self._complete(one, code)
        unused = {path for path, _ in self._layout.ignored}
        there = {cells.as_text(item.name) for item in self._survey.items if item.path not in unused}
        there.update(problem.key for problem in self._problems())
        for old in self._stored:
            old.is_unusable = not there.isdisjoint([*old.files, old.row.get("key")])
        cohort = Cohort(
            reconcile(self._stored, found, previous.mode), self._classes, previous.classes
        )
        self._check_erasures(cohort.leaving)
        tree_samples.fill_in_unread(cohort, previous, is_final=settings.transform is not None)
        if cohort.entries:
            self._layout.warnings += cohort.deal(previous.dealer(settings))
        ids = [entry.subject_ids for entry in cohort.entries]
        names = subjects.name_subjects(ids, [entry.key for entry in cohort.entries])
        for entry, own, subject in zip(cohort.entries, ids, names, strict=True):
            entry.row |= {"subject": subject, SUBJECT_IDS: "\n".join(own)}
        cohort.entries.sort(key=lambda entry: (split_order(entry.row.get("split")), entry.key))
        subject_of = {entry.name: entry.row["subject"] for entry in cohort.entries}
        layout = self._layout
        layout.warnings += leak_advice.warnings_for(self._tree, layout, subject_of, settings)
        return cohort

    def _complete(self, found: Found, code: str | None) -> None:
        """Give it its cells and its hash. `code` is the transform's digest, if it has one."""
        key, settings, old = found.name, self._settings, self._old_rows.get(found.name, {})
        case, recipe = self._cases[key], self._recipes.get(key)
        found.label = case.label
        found.row |= self._constants[key] | self._steering.get(key, {})
        split = old.get("split") if key in self._unjoined else case.split
        if split:
            found.row["split"] = split
        if recipe is None:
            found.arrays = ()
            return
        found.row[ITEMS] = record_of(self._root, case, self._probes)
        found.arrays = tree_samples.arrays_of(recipe) if settings.transform is None else None
        if code:
            orders = self._finisher.orders.items()
            rest, *alike = (
                [*tree_samples.made_from(one, self._probes, settings), *orders]
                for one in tree_samples.with_same_voxels(recipe, self._probes)
            )
            found.row[SAMPLE_HASH] = digest([code, key, *rest])
            found.same_as = [found.row[SAMPLE_HASH], *(digest([code, key, *one]) for one in alike)]
            # Another case may have lengthened the keys. That alone changes no voxel.
            old_key = self._stored_files.key_of(case.first)
            if old_key not in (None, key) and settings.transform is None:
                found.same_as += [digest([code, old_key, *one]) for one in (rest, *alike)]
        if settings.transform and key in self._unjoined:  # What it was given then is not known.
            found.same_as, found.row[SAMPLE_HASH] = [old.get(SAMPLE_HASH)], old.get(SAMPLE_HASH)

    def _check_erasures(self, leaving: Sequence[Row]) -> None:
        if self._previous.mode == "prune":
            if unlistable := self._survey.unlistable:
                raise SourceError(f"{unlistable[0][1]} --prune would take its samples for gone.")
            self._stored_files.require_disks(old.row for old in self._stored)
        elif leaving:
            keys = some((str(row.get("key")) for row in leaving), 5)
            self._layout.warnings.append(
                f"--overwrite drops {len(leaving):,} stored samples whose source is gone or "
                f"unusable: {keys}. --update would keep them."
            )

    def _fit(self, cohort: Cohort) -> None:
        """Measure the training split, if preprocessing needs its figures."""
        steps = self._finisher.steps
        if not (steps and steps.needs_figures and self._recipes):
            return
        by_split = defaultdict(list)
        for entry in cohort.entries:
            by_split[entry.row.get("split")].append(self._recipes[entry.name])
        runner = self._source.pool if self._source.reads_voxels else None
        training = fitting.training_members(by_split)
        steps = fitting.fit_to_files(steps, self._finisher, training, runner)
        self._finisher = replace(self._finisher, steps=steps)
        self._shapes = predict.sample_fields(self._layout, self._recipes, self._finisher)

    def _plan(self, cohort: Cohort) -> ConversionPlan:
        self._fit(cohort)
        layout, settings, steps = self._layout, self._settings, self._finisher.steps
        fields = predict.merge(layout, self._shapes)
        in_table = {
            n for one in self._recipes.values() for n in tree_samples.fields_in_table(one, settings)
        }
        if settings.transform is None:
            in_table |= {"key", *(name for own in self._constants.values() for name in own)}
        source = dict(self._described)
        source["figures"] = steps and steps.figures and steps.figures.to_json()
        source["transform"] = settings.transform and transform_digest(settings.transform)
        if order := self._finisher.orders.get(IMAGE):
            source["channels"] = [source["channels"][place] for place in order]
        table = self._table and Path(os.path.abspath(self._table))
        if table:
            source |= {"table": table.name, "table_path": labels.path_from(self._root, table)}
        problems = [p for p in self._problems() if not self._previous.withdrawn.mentioned_in(p.key)]
        plan = ConversionPlan(
            self._finisher,
            cohort,
            fields=fields,
            forecast=predict.forecast(fields, self._shapes, self._finisher.judge.hints),
            table_fields=[
                name
                for name in [*fields, *sorted(in_table)]
                if name in in_table and name not in COHORT_COLUMNS
            ],
            classes=self._classes,
            source={name: value for name, value in source.items() if value},
            structures=layout.structures,
            problems=problems,
            leftovers=leftovers(layout, self._probes) if problems else [],
            ignored=[entry for entry in self._survey.ignored + layout.ignored if entry[0] != table],
            exact=not (settings.transform or settings.codec or predict.shapes_are_estimates(steps)),
        )
        cut_shards(
            plan,
            cohort,
            self._recipes,
            self._shapes,
            self._probes,
            settings,
            self._previous.first_number,
        )
        return plan

    def _problems(self) -> list[Problem]:
        """Unreadable files count unless the layout has no use for them."""
        unused = {path for path, _ in self._layout.ignored}
        folders = [
            Problem(p.relative_to(self._root).as_posix(), text)
            for p, text in self._survey.unlistable
        ]
        files = [
            probe
            for item, probe in self._survey.probes.items()
            if isinstance(probe, Problem) and item.path not in unused
        ]
        return sorted(folders + files + self._layout.problems)
