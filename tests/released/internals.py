"""All that these tests import from outside the public API. If a module moves, mend it here."""

from nimble_worker.cli.main import app

try:
    from nimble_worker.core.settings import Settings, load_settings
except ModuleNotFoundError:  # the recorder runs this on the released code
    from nimble_worker.settings import Settings, load_settings

__all__ = ["Settings", "app", "load_settings"]
