"""Every other test here is only as strict as `losses`."""

import pytest

from tests.released.compare import losses


@pytest.mark.parametrize(
    ("released", "now"),
    [
        ({"a": 1}, {"a": 1, "b": 2}),
        ({"enum": ["fp32"]}, {"enum": ["int8", "fp32"]}),
        ({"anyOf": [{"enum": ["a"]}]}, {"anyOf": [{"type": "null"}, {"enum": ["b", "a"]}]}),
        ({"enum": ["a"], "type": "string"}, {"type": "string"}),
        ({"required": ["a"]}, {}),
        ({"minimum": 1, "maximum": 16}, {"maximum": 32}),
        ([0.5], [0.5004]),
    ],
)
def test_an_addition_or_a_rounding_is_no_loss(released, now):
    assert losses(released, now, tolerance=1e-3) == []


@pytest.mark.parametrize(
    ("released", "now", "loss"),
    [
        ({"a": {"b": None}}, {"a": {"c": None}}, "/a/b is gone"),
        ({"default": 1}, {"default": True}, "/default was 1, and is True"),
        ({"enum": ["fp32", "int8"]}, {"enum": ["fp32"]}, "/enum has lost 'int8'"),
        ({"a": {}}, {"a": {"required": ["b"]}}, "/a now requires b"),
        ({"maximum": 16}, {"maximum": 8}, "/maximum has narrowed to 8"),
        ({}, {"minimum": 1}, "/minimum has narrowed to 1"),
        ({"rows": [1]}, {"rows": [1, 1]}, "/rows was [1], and is [1, 1]"),
        ([0.5], [0.51], "/0 was 0.5, and is 0.51"),
    ],
)
def test_a_removal_a_change_or_a_narrowing_is_a_loss(released, now, loss):
    assert losses(released, now, tolerance=1e-3) == [loss]
