"""The errors that users can act on. Each message names the cause and, where there is one, the remedy."""

import errno
import importlib.util
import inspect
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from functools import cache, wraps
from typing import Any, cast


class PHHError(Exception):
    """The base class of every error that the package raises deliberately."""


class InputError(PHHError, ValueError):
    """A record, query, setting or encoder file is invalid."""


class NotFoundError(InputError):
    """The collection or the record id doesn't exist."""


class StoreError(PHHError):
    """Milvus rejected a request, or the collection's state doesn't allow it."""


class UnavailableError(StoreError):
    """Milvus is unreachable or busy: the same call may succeed later."""


class FileSystemError(StoreError, OSError):
    """A file can't be read or written, as on a disk that is full or read-only. It has the cause's `errno`."""


@contextmanager
def convert_os_errors() -> Iterator[None]:
    """Raise each OSError from the block as a FileSystemError."""
    try:
        yield
    except OSError as error:
        if isinstance(error, PHHError):
            raise
        message = f"{error.filename}: {error.strerror}." if error.filename else f"{error}."
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            message = "The disk is full. Free some space or set TMPDIR to a larger disk, then retry."
        converted = FileSystemError(message)
        converted.errno = error.errno
        raise converted from error


def raise_phh_errors[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Make a public function raise InputError for an unknown keyword argument, and FileSystemError for an OSError."""
    code = function.__code__
    names = set(code.co_varnames[: code.co_argcount + code.co_kwonlyargcount])

    @wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        if not code.co_flags & inspect.CO_VARKEYWORDS and (unknown := kwargs.keys() - names):
            raise InputError(f"{function.__qualname__.removesuffix('.__init__')} has no argument {min(unknown)!r}.")
        with convert_os_errors():
            return function(*args, **kwargs)

    return call


def require_extra(extra: str, *modules: str, otherwise: str = "") -> None:
    """Raise `PHHError` with the install command for `extra` unless all `modules` are installed.

    `otherwise` describes an alternative to installing it, and is appended to the message.
    """
    if not all(importlib.util.find_spec(module) for module in modules):
        torch_hint = ""
        if "torch" in modules:
            torch_hint = "\nWithout a GPU, first get a smaller torch: uv pip install --torch-backend auto torch"
        raise PHHError(
            f'This needs the "{extra}" extra: in a clone of milvus-phh, run pip install ".[{extra}]"'
            f" (or uv sync --inexact --extra {extra}){otherwise and ', or ' + otherwise}.{torch_hint}"
        )


def validate_values[T](target_type: type[T], values: Any, context: str = "") -> T:
    """Validate `values` with pydantic, and return them as a `target_type`.

    Raises:
        InputError: For the first invalid value, prefixed with `context`. Pydantic's own message is suppressed, because
            it repeats the input, which may contain a token.
    """
    from pydantic import ValidationError

    try:
        return cast(T, _get_adapter(cast(Hashable, target_type)).validate_python(values))
    except ValidationError as error:
        first_error = error.errors()[0]
        is_unknown_setting = first_error["type"] in ("extra_forbidden", "unexpected_keyword_argument")
        reason = "there is no such setting" if is_unknown_setting else first_error["msg"].removeprefix("Value error, ")
        raise InputError(
            ": ".join(filter(None, [context, ".".join(map(str, first_error["loc"])), reason])) + "."
        ) from None


@cache
def _get_adapter(target_type: Any) -> Any:
    from pydantic import TypeAdapter

    return TypeAdapter(target_type)
