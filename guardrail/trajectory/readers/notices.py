"""Word of what was read in part, or in doubt."""

import logging
import os

from guardrail.errors import InputError
from guardrail.util.text import printable


def warn(cause: str, file: str | os.PathLike[str] | None = None, line: int | None = None) -> None:
    """Goes to standard error, unless the application has set up logging."""
    logging.getLogger("guardrail.readers").warning("%s", printable(str(InputError(cause, file, line))))
