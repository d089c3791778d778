"""Connects harness.py to pytest."""

import contextlib
import functools

import pytest

import harness

_ZYGOTE = pytest.StashKey[harness.Zygote]()


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    if not pyfuncitem.get_closest_marker("gpu"):
        return None
    config = pyfuncitem.config
    if _ZYGOTE not in config.stash:
        config.stash[_ZYGOTE] = harness.Zygote()
        config.add_cleanup(config.stash[_ZYGOTE].close)
    config.stash[_ZYGOTE].run(pyfuncitem)
    return True


@pytest.fixture
def run_script(tmp_path):
    """Runs Python source in a new interpreter, and returns the CompletedProcess."""
    return functools.partial(harness.run_script, tmp_path)


@pytest.fixture(scope="module")
def servers():
    """Those from which `make gpu-check` forks its probes."""
    from gpu_check.framework import serving_forks

    with pytest.MonkeyPatch.context() as patch, contextlib.ExitStack() as stack:
        patch.setenv("LOWTIDE_SIM_DEVICES", "2")
        addresses = stack.enter_context(serving_forks(simulated=True))
        patch.undo()
        yield addresses
