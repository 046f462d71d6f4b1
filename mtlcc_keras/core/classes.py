"""Crop classes: merging across datasets, and parsing the original MTLCC's `classes.txt`."""

from collections.abc import Mapping, Sequence
from typing import Any

from mtlcc_keras.core.errors import InputError, format_list
from mtlcc_keras.core.records import Record

Label = int | str
"""A label from the input data. The labels of one dataset are all integers or all strings."""

UNLABELED = -1
"""The class index of a pixel that is excluded from the loss and all metrics."""

MAX_CLASS_COUNT = 1000

_VALID_MAP_CODES = range(1, 65536)


class CropClass(Record):
    """One class. Its index in a dataset's or run's `classes` is its class index."""

    id: Label
    name: str

    @property
    def key(self) -> str:
        """The id as a string, which identifies the class across datasets and runs."""
        return str(self.id)

    @property
    def normalized_name(self) -> str | None:
        """The case-folded name, or None if the name only repeats a numeric id."""
        return None if self.name == str(self.id) and self.key.lstrip("-").isdecimal() else self.name.casefold()


def check_class_count(class_count: int, source: str) -> None:
    """Raise `InputError` if `class_count` exceeds `MAX_CLASS_COUNT`. `source` names the input in the message."""
    if class_count > MAX_CLASS_COUNT:
        raise InputError(
            f"{source} gives {class_count:,} classes or more, and at most {MAX_CLASS_COUNT:,} are expected. These look "
            "like field ids or measurements: choose other labels, or merge them with `prepare --classes`."
        )


def join_classes(sources: Mapping[Any, Sequence[CropClass]]) -> tuple[CropClass, ...]:
    """Return the union of the classes in order of first occurrence. Conflicting ids or names raise `InputError`."""
    advice = "Assign both the same ids and names with `prepare --classes`."
    joined: dict[str, tuple[CropClass, object]] = {}
    for source, classes in sources.items():
        source_keys = {crop_class.key for crop_class in classes}
        classes_by_name = {
            crop_class.normalized_name: (crop_class, origin)
            for key, (crop_class, origin) in joined.items()
            if key not in source_keys
        }
        for crop_class in classes:
            if (
                crop_class.key not in joined
                and crop_class.normalized_name
                and crop_class.normalized_name in classes_by_name
            ):
                other, origin = classes_by_name[crop_class.normalized_name]
                raise InputError(
                    f"{crop_class.name!r} is class {other.id} in {origin} and {crop_class.id} in {source}. {advice}"
                )
            existing, origin = joined.setdefault(crop_class.key, (crop_class, source))
            if len({existing.name.casefold(), crop_class.name.casefold()} - {crop_class.key.casefold()}) > 1:
                raise InputError(
                    f"Class {crop_class.id} is {existing.name!r} in {origin} and {crop_class.name!r} in {source}. "
                    f"{advice}"
                )
            if existing.name == existing.key:
                joined[crop_class.key] = existing.model_copy(update={"name": crop_class.name}), source
    check_class_count(len(joined), " with ".join(map(str, sources)))
    result = [crop_class for crop_class, _ in joined.values()]
    if len({type(crop_class.id) for crop_class in result}) > 1:
        return tuple(crop_class.model_copy(update={"id": str(crop_class.id)}) for crop_class in result)
    return tuple(result)


def assign_map_codes(classes: Sequence[CropClass]) -> list[int]:
    """Return each class's raster value: its id if all ids are in 1 to 65535, otherwise its 1-based index."""
    ids = [
        crop_class.id for crop_class in classes if isinstance(crop_class.id, int) and crop_class.id in _VALID_MAP_CODES
    ]
    return ids if len(ids) == len(classes) else list(range(1, len(classes) + 1))


def read_classes_txt(text: str, source: object) -> tuple[CropClass, ...]:
    """Parse the `id|name` lines in file order. The first is the unknown class and is omitted."""
    classes = []
    for line_number, line in enumerate(text.removeprefix("\ufeff").splitlines(), start=1):
        code, separator, name = (part.strip() for part in line.partition("|"))
        if not separator:
            continue
        if not code.removeprefix("-").isdecimal():
            raise InputError(f"{source}, line {line_number}: expected `id|name` with an integer id, got {line!r}.")
        classes.append(CropClass(id=int(code), name=name or code))
    if len(classes) < 2:
        raise InputError(
            f"{source} has {len(classes)} line(s) of the form `id|name`. "
            "Expected the unknown class, such as `0|unknown`, and then one line for each crop."
        )
    ids = [crop_class.id for crop_class in classes]
    if duplicate_ids := sorted({code for code in ids if ids.count(code) > 1}):
        raise InputError(
            f"{source} lists the id(s) {format_list(duplicate_ids)} more than once. Remove the duplicates."
        )
    return tuple(classes[1:])
