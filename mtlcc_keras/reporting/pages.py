"""Self-contained HTML pages."""

import base64
import math
from collections.abc import Callable
from pathlib import Path

import jinja2

from mtlcc_keras.reporting.colors import format_hex_color


def write_page(template: str, path: Path, /, **values: object) -> None:
    """Render `template`, a path in the package such as `evaluation/report.html`, to `path`. `values` are escaped.

    A template extends `reporting/base.html`, defines the blocks `title`, `body` and optionally `style`, and may import
    the macros of `reporting/parts.html`. The filters are `percent`, `score` and `count` (a dash for NaN), `color` (an
    RGB tuple as hexadecimal) and `png` (PNG bytes as a data URL).
    """
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("mtlcc_keras", "."), autoescape=True, undefined=jinja2.StrictUndefined
    )
    environment.filters |= {
        "percent": _make_nan_safe_filter(lambda fraction: f"{100 * fraction:.1f}\N{NO-BREAK SPACE}%"),
        "score": _make_nan_safe_filter("{:.3f}".format),
        "count": _make_nan_safe_filter("{:,.0f}".format),
        "color": format_hex_color,
        "png": lambda image: f"data:image/png;base64,{base64.b64encode(image).decode()}",
    }
    path.write_text(environment.get_template(template).render(**values), encoding="utf-8")


def _make_nan_safe_filter(format_number: Callable[[float], str]) -> Callable[[float], str]:
    return lambda number: "-" if math.isnan(number) else format_number(number)
