"""`InputError`, and helpers for error messages."""

import contextlib
import re
import sys
from collections.abc import Iterable, Iterator, Sequence

# `Path` collapses the two slashes of a URL to one.
_URL_LOGIN = re.compile(r"(\b[a-z][a-z0-9+]+:/+)([^\s/?]*)@", re.IGNORECASE)
_URL_QUERY = re.compile(r"""(\b[a-z][a-z0-9+]+:/[^\s?]*)\?\S*?(?=[.,:;)\]'"]*(?:\s|$))""", re.IGNORECASE)


class InputError(ValueError):
    """Invalid input. The message states the file or parameter, the expected and the actual value, and the remedy.

    A message refers to a Python parameter in backticks, as `name` or `name=value`, and the command line prints the
    corresponding flag. The query and login of any URL are removed from the message.

    Example:
        ```python
        try:
            run = mtlcc_keras.load_run("run")
        except mtlcc_keras.InputError as error:
            print(error)
        ```
    """

    def __init__(self, message: str) -> None:
        super().__init__(redact_urls(message))


def redact_urls(text: str, url: str = "") -> str:
    """Remove the query and login of each URL in `text`, because they can contain credentials.

    Args:
        text: A message.
        url: A URL whose query and login are also removed where `text` quotes them without the rest of the URL.
    """
    query = url.partition("?")[2]
    login = match[2] if (match := _URL_LOGIN.match(url)) else ""
    # GDAL quotes the base name, which starts inside the query if that contains a slash. urllib quotes the password.
    for secret in filter(None, (query, query.rpartition("/")[2])):
        text = re.sub(rf"(\?|(?<![\w./])){re.escape(secret)}(?!\w)", "", text)
    for secret in filter(None, (login, login.partition(":")[2])):
        text = text.replace(f"{secret}@", "")
    return _URL_QUERY.sub(r"\1", _URL_LOGIN.sub(r"\1", text))


def format_list(items: Iterable[object], limit: int = 15) -> str:
    """Join `items` with commas, truncating the list after `limit` items."""
    names = [str(item) for item in items]
    suffix = f" and {len(names) - limit} more" if len(names) > limit else ""
    return (", ".join(names[:limit]) or "none") + suffix


def refuse_options(names: Sequence[str], reason: str) -> None:
    """Raise `InputError` if `names` is not empty. `reason` states why these options do not apply."""
    if names:
        options = format_list(f"`{name}`" for name in names)
        raise InputError(f"{reason}, so these would have no effect: {options}. Omit them.")


@contextlib.contextmanager
def translate_tensorflow_errors(path: object) -> Iterator[None]:
    """Re-raise a `tf.errors.OpError` from a file operation on `path` as `OSError`, without importing TensorFlow."""
    try:
        yield
    except Exception as error:
        if (tf := sys.modules.get("tensorflow")) and isinstance(error, tf.errors.OpError):
            raise OSError(f"TensorFlow cannot access {path}: {error.message}") from error
        raise
