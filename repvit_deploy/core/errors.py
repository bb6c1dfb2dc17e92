"""Errors that the user can act on. Any other exception is a bug in this package."""

NOTHING_WRITTEN = "Nothing was written."
_MAX_SUMMARY_LENGTH = 400


class DeployError(Exception):
    exit_code: int


class CheckFailed(DeployError):
    """A result was computed, and failed its check."""

    exit_code = 1


class AccuracyBudgetExceeded(CheckFailed):
    """An approximate model is valid, but its accuracy drop exceeds `max_drop`."""


class UserError(DeployError):
    """Invalid input, invalid usage, or a missing dependency."""

    exit_code = 2


def create_missing_extra_error(dependency: str, extra: str) -> UserError:
    return UserError(f"{dependency} is not installed. In the repvit-deploy checkout, run: pip install '.[{extra}]'")


def summarize_error(error: BaseException) -> str:
    """Return the type of `error` and the first line of its message."""
    lines = str(error).strip().splitlines()
    if not lines:
        return type(error).__name__
    return f"{type(error).__name__}: {lines[0][:_MAX_SUMMARY_LENGTH]}"


def escape_newlines(text: object) -> str:
    """Escape line breaks in untrusted `text`, which could otherwise forge a message or a command to a CI runner."""
    return str(text).replace("\n", "\\n").replace("\r", "\\r")
