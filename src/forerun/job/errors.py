"""The failures that reach the user as a message instead of a traceback."""


class InputError(Exception):
    """The input is wrong. The message names the file, key or line, and the fix. Exit status 2."""


class RunFailedError(Exception):
    """The input was fine but the work could not be finished. Exit status 1."""


def missing_extra(extra: str, purpose: str) -> InputError:
    return InputError(f"{purpose} needs the {extra} extra. In Forerun's checkout, run: pip install '.[{extra}]'")
