import pytest

from nimble_worker import SettingsError
from nimble_worker.paddler.addresses import checked_address


@pytest.mark.parametrize("address", ["[::1]:8060", "[::ffff:127.0.0.1]:8060", "localhost:8060"])
def test_an_address_that_fits_in_a_url_is_kept(address):
    assert checked_address(address, "balancer", "127.0.0.1:8061") == address


@pytest.mark.parametrize("address", ["[:::]:8060", "[127.0.0.1]:8060", "[abc]:8060", "::1:8060"])
def test_brackets_hold_an_ipv6_address_and_nothing_else(address):
    with pytest.raises(SettingsError, match="balancer: expected HOST:PORT"):
        checked_address(address, "balancer", "127.0.0.1:8061")
