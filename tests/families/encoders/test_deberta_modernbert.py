"""The expected values are transformers' and sentence-transformers'; see scripts/encoder_reference.py."""

import json

import numpy as np
import pytest

from tests.families.encoders.rig import outputs
from tests.tiny_deberta_modernbert import FIXTURE, WRITERS

REFERENCE = json.loads(FIXTURE.read_text())


@pytest.mark.parametrize("case", WRITERS)
def test_a_tiny_checkpoint_gives_the_reference_s_values(tmp_path, case):
    assert np.abs(outputs(WRITERS[case](tmp_path)) - REFERENCE[case]).max() < 2e-5
