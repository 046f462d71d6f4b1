"""Choosing a vector file's layer and label attribute, and reading them."""

import contextlib
import json
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyogrio
import pyogrio.errors
import pyogrio.raw

from mtlcc_keras.core.errors import InputError, format_list
from mtlcc_keras.core.labels import check_float_precision, normalize_column_name

PYOGRIO_ERRORS = (pyogrio.errors.DataSourceError, pyogrio.errors.DataLayerError)
LABEL_NAMES = frozenset(
    stem + separator + suffix
    for stem in ("label", "class", "crop")
    for separator in ("", "_")
    for suffix in ("", "id", "code", "type")
)
_FEATURE_ID_NAMES = ("id", "fid", "objectid")

Bounds = tuple[float, ...]

_BYTE_ENCODING = "ISO-8859-1"
"""Maps each byte to one character, so that GDAL and pyogrio return any text without loss or error."""
LABEL_FIELD_TYPES = ("OFTString", "OFTInteger", "OFTInteger64", "OFTReal")
_SHAPEFILE_DRIVER = "ESRI Shapefile"


def list_vector_layers(path: Path) -> list[str]:
    """Return the names of the layers that have geometries. A raster or an unreadable file has none."""
    try:
        return [name for name, geometry_type in pyogrio.list_layers(path) if geometry_type]
    except PYOGRIO_ERRORS:
        return []


def choose_layer(path: Path, layer: str | None, error_suffix: str) -> str:
    """Return `layer`, or the only layer if it is None. `error_suffix` ends the message for a file without layers."""
    layers = list_vector_layers(path)
    if not layers:
        raise InputError(f"{path} is not a readable {error_suffix}")
    if layer in layers or (layer is None and len(layers) == 1):
        return layer or layers[0]
    problem = "has several layers" if layer is None else f"has no layer {layer!r}"
    raise InputError(f"{path} {problem}. Select one with `layer`: {format_list(layers)}.")


def find_label_column(
    source: Path | str,
    names: Sequence[str],
    label_field: str | None,
    preferred: Collection[str] = (),
    examples: Iterable[Any] = (),
) -> int:
    """Return the index in `names` of the label attribute.

    Args:
        source: The subject of error messages.
        names: The attribute names.
        label_field: The requested name, matched case-insensitively. If None, there must be exactly one candidate.
        preferred: Candidate names that take precedence over `LABEL_NAMES`.
        examples: A value of each attribute, for the error message. It is only iterated on failure.
    """
    keys = [normalize_column_name(name) for name in names]
    if label_field is not None:
        searches = [(names, {label_field}), (keys, {normalize_column_name(label_field)})]
    else:
        only_attribute = {key for key in keys if len(keys) == 1 and key not in _FEATURE_ID_NAMES}
        searches = [(keys, {*candidates}) for candidates in (preferred, LABEL_NAMES, only_attribute)]
    for spellings, candidates in searches:
        if matches := [index for index, name in enumerate(spellings) if name in candidates]:
            break
    if len(matches) == 1:
        return matches[0]
    if label_field is None:
        problem = "has no unambiguous label attribute"
    else:
        problem = f"has {'more than one' if matches else 'no'} attribute {label_field!r}"
    descriptions = [f"{name} (such as {value})" for name, value in zip(names, examples, strict=False)] or names
    raise InputError(f"{source} {problem}.\nFound: {format_list(descriptions, 30)}\nSelect one with `label_field`.")


def check_label_type(field_type: str, attribute_description: str) -> None:
    """Raise `InputError` unless the OGR type `field_type` is text or numeric."""
    if field_type not in LABEL_FIELD_TYPES:
        raise InputError(
            f"{attribute_description} must contain text or numbers, but has the type "
            f"{field_type.removeprefix('OFT')}. Select another attribute with `label_field`."
        )


def count_skipped_features(path: Path, read_count: int) -> int:
    """Return how many entries of a GeoJSON file GDAL skipped without a warning, given that it read `read_count`."""

    def count_features(entry: dict[str, Any]) -> int | None:
        return len(entry["features"]) if isinstance(entry.get("features"), list) else None

    if path.suffix.lower() not in (".geojson", ".json"):
        return 0
    try:
        # The hook discards each parsed feature, so only the text is held in memory.
        entry_count = json.loads(path.read_text("utf-8-sig", "replace"), object_hook=count_features, strict=False)
    except ValueError:
        return 0  # GDAL also reads files that are not valid JSON, such as newline-delimited features.
    return max(0, entry_count - read_count) if isinstance(entry_count, int) else 0


class VectorLayer:
    """One layer. Attributes are read on request, so the content of the other attributes cannot cause an error.

    Args:
        path: The file.
        name: The layer name.
        encoding: The text encoding. Defaults to the one that the file declares, else UTF-8.

    Attributes:
        info: The result of `pyogrio.read_info`.
        field_names: The attribute names. Undecodable bytes are replaced by U+FFFD.
    """

    def __init__(self, path: Path, name: str, encoding: str | None = None) -> None:
        self.path, self.name, self._encoding = path, name, encoding or "utf-8"
        try:
            "".encode(self._encoding)
        except LookupError:
            raise InputError(f"`encoding` must be a text encoding such as cp1252, got {encoding!r}.") from None
        with self._translate_errors():
            self._read_encoding = None if encoding is None and self._has_declared_code_page() else _BYTE_ENCODING
            self.info: dict[str, Any] = pyogrio.read_info(
                path, layer=name, encoding=self._read_encoding, force_feature_count=True, force_total_bounds=True
            )
            self.field_names = [self._decode_text(field, "replace") for field in self.info["fields"]]

    def read_geometries(self, bounds: Bounds | None = None, *, force_2d: bool = True) -> tuple[np.ndarray, np.ndarray]:
        """Return the ids and the WKB of the features that intersect `bounds`. Curves are linearized."""
        with self._translate_errors():
            _, ids, wkb, _ = self._read_features(columns=[], bbox=bounds, force_2d=force_2d, return_fids=True)
        return ids, wkb

    def read_attribute(self, index: int, bounds: Bounds | None = None, max_features: int | None = None) -> np.ndarray:
        """Return a text or numeric attribute in the order of `read_geometries`.

        Undecodable bytes become surrogate escapes: pass the values that are used to `check_values`.
        """
        check_label_type(self.info["ogr_types"][index], self.describe_attribute(index))
        with self._translate_errors():
            try:
                *_, (values,) = self._read_features(
                    columns=[self.info["fields"][index]], bbox=bounds, max_features=max_features
                )
            except UnicodeDecodeError:
                # GDAL does not validate a shapefile that declares UTF-8, and pyogrio decodes it strictly.
                return VectorLayer(self.path, self.name, "utf-8").read_attribute(index, bounds, max_features)
            if values.dtype == object:
                decoded = {text: self._decode_text(text, "surrogateescape") for text in set(values) - {None}}
                values = np.array([decoded.get(text) for text in values], object)
        return values

    def check_values(self, index: int, values: np.ndarray) -> None:
        """Raise `InputError` if `values` from `read_attribute` contain undecodable bytes or rounded codes."""
        check_float_precision(values, self.describe_attribute(index))
        for text in sorted({value for value in values.tolist() if isinstance(value, str)}):
            try:
                text.encode()
            except UnicodeEncodeError:
                content = text.encode(self._encoding, "surrogateescape")
                raise self._make_encoding_error(self.describe_attribute(index), content) from None

    def read_examples(self) -> Iterable[object]:
        """Yield the first value of each attribute, for error messages."""
        for index, field_type in enumerate(self.info["ogr_types"]):
            values = self.read_attribute(index, max_features=1) if field_type in LABEL_FIELD_TYPES else np.empty(0)
            yield str(values[0]).encode(errors="replace").decode() if len(values) else "..."

    def read_table(self, *, return_fids: bool) -> tuple[dict[str, Any], pa.Table]:
        """Return the result of `pyogrio.read_arrow` for the whole layer, with all text decoded."""
        # The Arrow reader accepts an encoding for shapefiles only. Other drivers return the stored bytes.
        encoding = self._read_encoding if self.info["driver"] == _SHAPEFILE_DRIVER else None
        with self._translate_errors():
            try:
                metadata, table = pyogrio.read_arrow(
                    self.path, layer=self.name, encoding=encoding, return_fids=return_fids
                )
            except UnicodeDecodeError as error:
                raise InputError(
                    f"{self.path} must have UTF-8 attribute names, but has {error.object[:80]!r}. "
                    "Rename the attribute, or save the file as UTF-8."
                ) from None

        def decode_text(content: bytes, source: str) -> str:
            content = content.decode().encode(encoding) if encoding else content
            try:
                return content.decode(self._encoding)
            except UnicodeError:
                raise self._make_encoding_error(source, content) from None

        for index, field in enumerate(table.schema):
            name, column = decode_text(field.name.encode(), f"{self.path}, an attribute name,"), table[index]
            if pa.types.is_string(field.type):
                raw_values = column.cast(pa.binary())
                distinct = raw_values.unique().drop_null()
                texts = [decode_text(content, f"{self.path}, attribute {name!r},") for content in distinct.to_pylist()]
                column = pa.array(texts, pa.string()).take(pc.index_in(raw_values, distinct))
            table = table.set_column(index, field.with_name(name), column)
        return metadata, table

    def describe_attribute(self, index: int) -> str:
        return f"{self.path}, attribute {self.field_names[index]!r},"

    def _has_declared_code_page(self) -> bool:
        """Return whether this is a shapefile whose .cpg file or DBF header makes GDAL convert its text to UTF-8."""
        try:
            info = pyogrio.read_info(self.path, layer=self.name)
        except UnicodeDecodeError:
            return False
        return bool(info["driver"] == _SHAPEFILE_DRIVER and info["encoding"] == "UTF-8")

    def _read_features(self, **options: Any) -> Any:
        return pyogrio.raw.read(self.path, layer=self.name, encoding=self._read_encoding, **options)

    def _decode_text(self, text: str, errors: str) -> str:
        return text.encode(self._read_encoding).decode(self._encoding, errors) if self._read_encoding else text

    def _make_encoding_error(self, source: str, content: bytes) -> InputError:
        return InputError(
            f"{source} is not valid {self._encoding} text: {content[:80]!r}.\n"
            "Specify the file's encoding with `encoding`, such as cp1252."
        )

    @contextlib.contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except UnicodeDecodeError as error:
            raise self._make_encoding_error(str(self.path), error.object) from None
        except (*PYOGRIO_ERRORS, OSError) as error:
            raise InputError(f"{self.path} is truncated or damaged: {error}\nCopy or export it again.") from error
