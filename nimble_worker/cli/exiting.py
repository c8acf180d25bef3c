"""Ending the process while a thread may be stuck."""

import os
import sys
from typing import NoReturn


def exit_now(status: int) -> NoReturn:
    """Python's own exit would wait for a run, a load or a name lookup, or tear the runtime down under it."""
    sys.stderr.flush()
    os._exit(status)
