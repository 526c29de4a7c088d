"""The exceptions that nbguard raises on purpose."""


class NbguardError(Exception):
    """Something that one line explains. IPython shows that line in place of a traceback."""

    def _render_traceback_(self) -> list[str]:
        return [f"{type(self).__name__}: {self}"]


class UsageError(NbguardError, ValueError):
    """nbguard was called in a way that it cannot act on."""


class CheckFailed(NbguardError):
    """The verdict is `fail`."""


class UntrainedModel(NbguardError):
    """A model whose `train()` was withheld was about to be saved or pushed."""


class CannotRehearse(BaseException):
    """Ends a rehearsal through no fault of the user's. Their `except Exception` must not swallow it."""
