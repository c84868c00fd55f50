"""The errors that a caller may want to tell apart. Other bad input is a TypeError or ValueError."""


class UnsupportedError(NotImplementedError, ValueError):
    """The call is valid attention, but the stage or the card cannot run it."""


class KernelUnavailableError(RuntimeError):
    """The kernel exists as source, but cannot be built or loaded on this machine."""


class BadTableError(ValueError):
    """A kernel of an earlier call met a wrong offset, length, page or index, and wrote NaN."""
