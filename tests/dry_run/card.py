"""What the stand-in card has seen. Only a process that was started in its environment can ask."""

import ctypes
from functools import cache


@cache
def _card():
    card = ctypes.CDLL("libcard.so")
    card.dry_run_launches.restype = card.dry_run_refusals.restype = ctypes.c_char_p
    card.dry_run_peak_bytes.restype = ctypes.c_size_t
    return card


def launches():
    """The kernels' mangled names. Like the two below, it counts from its last call."""
    return _card().dry_run_launches().decode().splitlines()


def refusals():
    return sorted(set(_card().dry_run_refusals().decode().splitlines()))


def peak_bytes():
    return _card().dry_run_peak_bytes()
