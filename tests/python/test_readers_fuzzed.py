"""The targets that `make fuzz` runs under libFuzzer, on seeded input."""

import random

import pytest

import readers


@pytest.mark.any_torch
@pytest.mark.gpu(install=False)
@pytest.mark.parametrize("target", [readers.fuzz_record, readers.fuzz_snapshot])
def test_a_changed_file_is_read_or_refused(target):
    rng = random.Random(0)
    outcomes = [target(rng.randbytes(rng.choice((5, 9, 17)))) for _ in range(600)]
    assert target(b"")
    assert set(outcomes) == {True, False}
