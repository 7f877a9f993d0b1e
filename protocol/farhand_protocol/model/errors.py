"""Everything that Farhand raises on purpose. Each message is one line and holds no secret."""


class FarhandError(Exception):
    """The root of Farhand's errors."""


class InvalidInput(FarhandError, ValueError):
    """An argument was refused before anything was stored."""


class RedisUnavailable(FarhandError):
    """Redis cannot be reached, or refuses the login."""


class RedisFull(FarhandError):
    """Redis has no room for more data."""


class StoreFailed(FarhandError):
    """The fleet's store cannot be reached, refuses a request, or has lost or damaged data."""


class CommandRefused(FarhandError):
    """Redis answered with an error, such as a missing permission. Not public."""


class WrongFormat(FarhandError):
    """Redis holds data that this version of Farhand may not use, or not yet. Not public."""


class JobNotFound(FarhandError, LookupError):
    """No job has this id, name or prefix, or the job's data has been deleted."""


class RequestRefused(FarhandError):
    """The job is in no state for what was asked of it."""


class SessionBusy(RequestRefused):
    """The session has a turn, and the caller asked not to wait."""


class WaitTimeout(FarhandError, TimeoutError):
    """A wait ran out of time. The job goes on."""
