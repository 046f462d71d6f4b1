"""Mapping labels to a dataset's classes, according to the optional `classes` file."""

import dataclasses
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path

from mtlcc_keras.core.classes import UNLABELED, CropClass, Label, check_class_count
from mtlcc_keras.core.errors import InputError, format_list
from mtlcc_keras.core.labels import check_label_texts, format_label, normalize_column_name, normalize_labels
from mtlcc_keras.tables.files import TableFile

_COLUMN_NAMES = {"id": ("id", "label", "code"), "name": ("name",), "merge_into": ("merge_into",), "ignore": ("ignore",)}
_GROUPED_DIGITS_PATTERN = re.compile(r"\d{1,3}([ ,.']\d{3})+")
_TRUE_VALUES = ("yes", "y", "true", "1", "x")
_FALSE_VALUES = ("no", "n", "false", "0", "")


@dataclasses.dataclass(frozen=True)
class _LabelRule:
    name: str | None = None
    merge_into: str | None = None
    ignore: bool = False


def assign_classes(
    labels: Iterable[Label],
    class_file: Path | None = None,
    names: Mapping[Label, str] | None = None,
    *,
    source: str = "The label column",
    zero_is_unlabeled: bool = False,
) -> tuple[tuple[CropClass, ...], dict[Label, int]]:
    """Return the classes of `labels`, sorted by id, and each label's class index or `UNLABELED`.

    Args:
        labels: The output of `normalize_labels`, without None.
        class_file: A CSV with the column `id` and any of `name`, `merge_into` and `ignore`. Labels that share a name
            are merged. An unlisted label becomes a separate class.
        names: Names from the source itself, for labels that the file does not name.
        source: The origin of the labels, for error messages.
        zero_is_unlabeled: Whether the class with the id 0 is excluded, as it is for labels on scenes.
    """
    texts = {label: format_label(label) or "" for label in set(labels)}
    check_label_texts(texts.values(), source)
    rules = _read_rules(class_file) if class_file else {}
    rule_ids_by_casefold = {text.casefold(): text for text in rules}
    texts = {
        label: text if text in rules else rule_ids_by_casefold.get(text.casefold(), text)
        for label, text in texts.items()
    }
    if rules and texts and rules.keys().isdisjoint(texts.values()):
        raise InputError(
            f"{class_file} lists none of the labels.\nLabels: {format_list(sorted(texts.values()))}\n"
            f"Its ids: {format_list(rules)}\nCheck that its id column contains the same codes as your labels."
        )
    _check_case_collisions(set(texts.values()) - rules.keys())
    known_labels = {*texts.values(), *rules}
    for text in {*rules, *(rule.merge_into or "" for rule in rules.values())} - set(texts.values()):
        if _GROUPED_DIGITS_PATTERN.fullmatch(text) and (digits := re.sub(r"\D", "", text)) in known_labels:
            raise InputError(f"{class_file} lists {text!r}, and the label is {digits}. Write ids without separators.")

    targets = _resolve_targets(rules, class_file)
    label_targets = {label: target for label, text in texts.items() if (target := targets.get(text, text)) is not None}
    if texts and not label_targets:
        raise InputError(
            f"{class_file} ignores every label ({format_list(sorted(texts.values()))}). Keep some of them."
        )
    if zero_is_unlabeled:
        label_targets = {label: target for label, target in label_targets.items() if target != "0"}
    check_class_count(len(set(label_targets.values())), source)
    candidates = sorted({*label_targets.values(), *filter(None, targets.values())})
    ids = {text: code for text, code in zip(candidates, normalize_labels(candidates), strict=True) if code is not None}

    class_names = {format_label(label): name for label, name in (names or {}).items()}
    class_names |= {text: rule.name for text, rule in rules.items() if rule.name}
    sorted_targets = sorted(set(label_targets.values()), key=ids.__getitem__)
    class_indices = {text: index for index, text in enumerate(sorted_targets)}
    classes = tuple(CropClass(id=ids[text], name=class_names.get(text) or text) for text in sorted_targets)
    check_label_texts((crop_class.name for crop_class in classes), source)
    return classes, {
        label: class_indices[label_targets[label]] if label in label_targets else UNLABELED for label in texts
    }


def _check_case_collisions(texts: set[str]) -> None:
    variants = defaultdict(list)
    for text in sorted(texts):
        variants[text.casefold()].append(text)
    if collisions := [" / ".join(group) for group in variants.values() if len(group) > 1]:
        raise InputError(
            f"Some labels differ only in letter case: {format_list(collisions)}.\nUse one spelling for each, or pass "
            "a `classes` file that lists one spelling (to merge them) or all spellings (to keep them separate)."
        )


def _resolve_targets(rules: dict[str, _LabelRule], path: Path | None) -> dict[str, str | None]:
    """Return the class id of each listed label, or None if it is ignored. The result depends only on `rules`."""
    labels_by_name = defaultdict(list)
    for text, rule in rules.items():
        if rule.name and not rule.ignore and not rule.merge_into:
            labels_by_name[rule.name].append(text)
    shared_ids: dict[str, str] = {}
    for name, members in labels_by_name.items():
        if len(members) > 1:
            numbers = [code for code in normalize_labels(members) if isinstance(code, int)]
            if not numbers and name in rules and name not in members:
                raise InputError(
                    f"{path} uses {name!r} both as a label and as the name of other labels. Use merge_into."
                )
            shared_ids |= dict.fromkeys(members, str(min(numbers)) if numbers else name)

    def resolve_target(text: str, visited: tuple[str, ...] = ()) -> str | None:
        if text in visited:
            raise InputError(
                f"{path} merges labels in a cycle: {' -> '.join([*visited, text])}. Remove one merge_into."
            )
        rule = rules.get(text, _LabelRule())
        if rule.ignore:
            return None
        return resolve_target(rule.merge_into, (*visited, text)) if rule.merge_into else shared_ids.get(text, text)

    return {text: resolve_target(text) for text in rules}


def _read_rules(path: Path) -> dict[str, _LabelRule]:
    file = TableFile(path, [name for names in _COLUMN_NAMES.values() for name in names])
    keys = [normalize_column_name(name) for name in file.names]
    column_indices = {
        role: keys.index(name) for role, names in _COLUMN_NAMES.items() for name in names[::-1] if name in keys
    }
    if "id" not in column_indices or len(column_indices) < 2:
        raise InputError(
            f"{path} is not a classes file.\nExpected: the column id, and any of name, merge_into and ignore\n"
            f"Found: {format_list(file.names)}\nStart it with a header such as `id,name`."
        )
    rules: dict[str, _LabelRule] = {}
    for row_numbers, columns in file.iterate_batches(list(column_indices.values())):
        for row_number, *cells in zip(row_numbers, *(column.to_pylist() for column in columns), strict=True):
            location = file.format_location(row_number)
            check_label_texts(cells, f"{location},")
            row = {role: format_label(cell) for role, cell in zip(column_indices, cells, strict=True)}
            if not any(row.values()):
                continue
            text, ignore = row["id"], (row.get("ignore") or "").casefold()
            if text is None:
                raise InputError(f"{location} has no id. Set the id, or remove the line.")
            if ignore not in _TRUE_VALUES + _FALSE_VALUES:
                raise InputError(f"{location}: expected yes, no or an empty cell in column ignore, got {ignore!r}.")
            rule = _LabelRule(
                name=row.get("name"),
                merge_into=None if row.get("merge_into") == text else row.get("merge_into"),
                ignore=ignore in _TRUE_VALUES or (row.get("name") or "").casefold() == "ignore",
            )
            if rules.setdefault(text, rule) != rule:
                raise InputError(f"{location} lists {text} again, with other values. Keep one line for each label.")
    if not rules:
        raise InputError(f"{path} has a header and no rows. List the labels below it, or omit `classes`.")
    return rules
