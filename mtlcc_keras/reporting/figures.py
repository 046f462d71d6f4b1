"""The shared Matplotlib style, and PNG encoding."""

import contextlib
import io
import warnings
from collections.abc import Iterator

import matplotlib
import matplotlib.font_manager
import matplotlib.image
import numpy as np
from matplotlib.figure import Figure

_FALLBACK_FONTS = (
    "Noto Sans",
    "Noto Sans CJK JP",
    "Noto Sans CJK SC",
    "WenQuanYi Zen Hei",
    "WenQuanYi Micro Hei",
    "Droid Sans Fallback",
    "Arial Unicode MS",
    "Microsoft YaHei",
    "Malgun Gothic",
)


@contextlib.contextmanager
def use_plot_style() -> Iterator[None]:
    """Apply the shared style while figures are built and saved. Also usable as the decorator `@use_plot_style()`.

    Math text is disabled, so `$` is literal. Glyphs that the default font lacks come from an installed fallback font.
    Without one they render as boxes, so a page should also list its class names in HTML.
    """
    installed_fonts = set(matplotlib.font_manager.get_font_names())
    style = {
        "text.parse_math": False,
        "text.usetex": False,
        "font.family": ["DejaVu Sans", *(name for name in _FALLBACK_FONTS if name in installed_fonts)],
        "axes.spines.top": False,
        "axes.spines.right": False,
        "figure.constrained_layout.use": True,
        "legend.frameon": False,
    }
    with matplotlib.rc_context(style), warnings.catch_warnings():  # type: ignore[arg-type]
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        yield


def encode_figure_png(figure: Figure, dpi: int = 120) -> bytes:
    """Encode a figure that was built within `use_plot_style`."""
    buffer = io.BytesIO()
    with use_plot_style():
        figure.savefig(buffer, format="png", dpi=dpi, bbox_inches="tight")
    return buffer.getvalue()


def encode_array_png(pixels: np.ndarray) -> bytes:
    """Encode `pixels` `(rows, columns, 3 or 4)`, uint8 or floats from 0 to 1, without resampling."""
    buffer = io.BytesIO()
    matplotlib.image.imsave(buffer, np.ascontiguousarray(pixels), format="png")
    return buffer.getvalue()
