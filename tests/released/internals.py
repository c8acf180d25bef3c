"""All that these tests import from outside the public API. If a module moves, mend it here."""

from nimble_worker.cli.main import app
from nimble_worker.settings import Settings, load_settings

__all__ = ["Settings", "app", "load_settings"]
