"""The project's own checks can still fail."""

from pathlib import Path

import pytest

import breakages
import check_includes

pytestmark = pytest.mark.any_torch


@pytest.mark.parametrize("name", breakages.BREAKAGES)
def test_each_breakage_still_fits_the_code(name):
    path, sound, _ = breakages.BREAKAGES[name]
    assert (breakages.ROOT / "allocator" / path).read_text().count(sound) == 1


@pytest.mark.parametrize(
    ("file", "header", "is_allowed"),
    [
        ("allocator/device/a.h", '"placement/layout.h"', True),
        ("allocator/placement/a.h", "<vector>", True),
        ("allocator/placement/a.h", '"device/device.h"', False),
        ("allocator/placement/a.h", '"../device/device.h"', False),
        ("allocator/placement/a.h", "<device/device.h>", False),
        ("allocator/streams/a.cpp", "<cuda.h>", False),
        ("allocator/streams/a.cpp", '"driver/library.h"', False),
        ("allocator/process/a.cpp", "<c10/core/Allocator.h>", False),
        ("allocator/heaps/a.h", '"device/device.h"', False),
        ("allocator/accounting/a.h", '"placement/block.h"', False),
        ("torch_plugin/adapter/a.cpp", '"process/process.h"', True),
        ("torch_plugin/adapter/a.cpp", '"heaps/memory.h"', False),
        ("simulator/a.cpp", '"base/units.h"', False),
        ("include/lowtide/a.h", '"base/units.h"', False),
        ("allocator/annex/a.h", "<vector>", False),
    ],
)
def test_includes_run_one_way(file, header, is_allowed, tmp_path):
    Path(tmp_path, file).parent.mkdir(parents=True)
    Path(tmp_path, file).write_text(f"#include {header}\n")
    assert (not list(check_includes.faults(tmp_path))) == is_allowed
