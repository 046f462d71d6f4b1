"""A map's class names and colors, in the sidecar file from which GDAL and QGIS read them."""

import re
from collections.abc import Sequence
from pathlib import Path
from xml.etree import ElementTree

from mtlcc_keras.core.classes import CropClass, assign_map_codes
from mtlcc_keras.core.errors import InputError
from mtlcc_keras.core.labels import normalize_labels

CODED_TAG = "MTLCC_CODED"
"""Marks a map whose pixel values are not the class ids, and which therefore requires the sidecar file."""

_INTEGER, _TEXT = "0", "2"
_FIELDS = (
    # Name, type, and GDAL's GDALRATFieldUsage.
    ("Value", _INTEGER, "5"),
    ("Class", _TEXT, "2"),
    ("Label", _TEXT, "0"),
    ("Count", _INTEGER, "1"),
    ("Red", _INTEGER, "6"),
    ("Green", _INTEGER, "7"),
    ("Blue", _INTEGER, "8"),
)


def replace_control_characters(text: object) -> str:
    """Return `text` with spaces instead of the control characters that are invalid in XML."""
    return re.sub("[\x00-\x1f\ufffe\uffff]", " ", str(text))


def get_legend_path(map_path: Path) -> Path:
    return map_path.with_name(f"{map_path.name}.aux.xml")


def read_legend(path: Path) -> dict[int, CropClass]:
    """Return the class of each pixel value. Empty if `path` does not exist or was not written by `write_legend`."""
    if not path.is_file():
        return {}
    try:
        table = ElementTree.parse(path).find("PAMRasterBand/GDALRasterAttributeTable")
    except ElementTree.ParseError as error:
        raise InputError(f"{path} is damaged: {error}. Copy it again, together with its map.") from error
    if table is None or [name.text for name in table.iter("Name")][:3] != [field[0] for field in _FIELDS[:3]]:
        return {}
    rows = [[cell.text or "" for cell in row] for row in table.iter("Row")]
    labels = normalize_labels(row[2] for row in rows)
    return {
        int(row[0]): CropClass(id=row[2] if label is None else label, name=row[1])
        for row, label in zip(rows, labels, strict=True)
    }


def write_legend(
    path: Path, classes: Sequence[CropClass], counts: Sequence[int], colors: Sequence[Sequence[int]]
) -> None:
    """Write category names and a raster attribute table, whose `Label` column contains the class id of each value."""
    codes = assign_map_codes(classes)
    root = ElementTree.Element("PAMDataset")
    band = ElementTree.SubElement(root, "PAMRasterBand", band="1")
    names = {code: crop.name for code, crop in zip(codes, classes, strict=True)}
    categories = ElementTree.SubElement(band, "CategoryNames")
    for code in range(max(codes) + 1):
        ElementTree.SubElement(categories, "Category").text = replace_control_characters(names.get(code, ""))

    table = ElementTree.SubElement(band, "GDALRasterAttributeTable", tableType="thematic")
    for index, field in enumerate(_FIELDS):
        definition = ElementTree.SubElement(table, "FieldDefn", index=str(index))
        for tag, text in zip(("Name", "Type", "Usage"), field, strict=True):
            ElementTree.SubElement(definition, tag).text = text
    for index, (code, crop, count, color) in enumerate(zip(codes, classes, counts, colors, strict=True)):
        row = ElementTree.SubElement(table, "Row", index=str(index))
        for cell in (code, crop.name, crop.id, count, *color):
            ElementTree.SubElement(row, "F").text = replace_control_characters(cell)
    ElementTree.indent(root)
    ElementTree.ElementTree(root).write(path, encoding="utf-8")
