"""The errors that the store distinguishes in order to retry, split or redirect a request."""

from milvus_phh.errors import StoreError, UnavailableError


class TransientError(UnavailableError):
    """The connection failed. The request may or may not have been executed."""


class BusyError(TransientError):
    """Milvus answered that it can't serve the request yet."""


class RateLimitError(BusyError):
    """A quota rejected the request before any of it was executed."""


class RequestError(StoreError):
    """Milvus answered with an error status."""


class TableNotFoundError(RequestError):
    """The table doesn't exist. A swap may just have dropped it."""


class NotLoadedError(RequestError):
    """The table is not in the server's memory."""


class TooManyTablesError(RequestError):
    """The server has as many collections as it allows."""


class ReplyTooLargeError(RequestError):
    """The reply would exceed Milvus's or gRPC's size limit, by default 64 MB or more."""


class RebuildConflictError(StoreError):
    """Another process is rebuilding the collection."""
