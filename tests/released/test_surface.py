"""A program written against the release finds all that it used. Additions pass."""

import pytest

from tests.released import surface
from tests.released.compare import losses
from tests.released.rig import recorded

PINS = recorded("surface.json")


@pytest.fixture(scope="module", params=["server", "agent"])
def process(request, tmp_path_factory):
    return PINS[request.param], getattr(surface, request.param)(tmp_path_factory.mktemp(request.param))


@pytest.mark.parametrize("package", surface.PACKAGES)
def test_exported_names_keep_their_members_arguments_and_defaults(package):
    assert losses(PINS["exports"][package], surface.exports(package)) == []


def test_commands_keep_their_flags_and_defaults():
    assert losses(PINS["commands"], surface.commands()) == []


def test_settings_keep_their_values_limits_and_defaults():
    assert losses(PINS["settings"], surface.settings()) == []


def test_routes_keep_their_statuses_headers_and_fields(process):
    released, now = process
    assert losses(released["routes"], now["routes"]) == []


def test_metrics_keep_their_names_types_and_labels(process):
    released, now = process
    assert losses(released["metrics"], now["metrics"]) == []
