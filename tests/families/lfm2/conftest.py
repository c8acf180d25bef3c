from tests.images.conftest import layout

__all__ = ["layout"]
