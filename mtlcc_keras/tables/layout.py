"""Options for parsing a long table."""

import dataclasses
import datetime as dt
from typing import Literal


@dataclasses.dataclass(frozen=True)
class TableLayout:
    """Column names and parsing options of a long table. Fields that are None are inferred from the table.

    Attributes:
        id_column: Overrides the default column name, as do the other `_column` fields.
        date_format: A `strptime` format, such as `%d/%m/%Y`.
        decimal: The decimal separator. The other character is then accepted as a thousands separator.
        scale: The value that represents a reflectance of 1 in the Sentinel-2 bands.
        nodata: The value that marks missing data, in any band.
        encoding: The text encoding of a CSV file. Defaults to UTF-8.
        offset: The additive offset of the Sentinel-2 bands, in reflectance x 10000: 1000 or 0. Its sign is ignored.
        offset_from: The first date to which `offset` applies. By default, the dates are inferred from the values.
    """

    id_column: str | None = None
    date_column: str | None = None
    season_column: str | None = None
    label_column: str | None = None
    split_column: str | None = None
    group_column: str | None = None
    lon_column: str | None = None
    lat_column: str | None = None
    date_format: str | None = None
    decimal: Literal[".", ","] | None = None
    scale: float | None = None
    nodata: float | None = None
    encoding: str | None = None
    offset: int | None = None
    offset_from: dt.date | None = None
