"""The optional libraries."""

from importlib.util import find_spec
from typing import Literal

from nimble_worker.core.errors import SettingsError

_LIBRARIES = {"excel": "openpyxl", "parquet": "pyarrow"}


def require_extra(extra: Literal["excel", "parquet"]) -> None:
    if find_spec(_LIBRARIES[extra]) is None:
        raise SettingsError(
            f"{extra.title()} files need {_LIBRARIES[extra]}: pip install 'nimble-worker[{extra}]'"
        )
