"""Puts Lowtide in the place of PyTorch's CUDA allocator. Nothing here makes a CUDA call."""

import contextlib
import os
import threading
import warnings

from lowtide import _recorder, _tagging
from lowtide._base.errors import LowtideError, OptionError
from lowtide._collecting import sites, spills
from lowtide._install import neighbours, observing, options, sharing
from lowtide._install.handle import AllocatorHandle
from lowtide._native import core
from lowtide._tagging import switch
from lowtide._torch import adapter, checks, clean_exit

_lock = threading.Lock()
_program_has_chosen = False


def install(**given: object) -> None:
    """Makes Lowtide this process's CUDA allocator. Call it before the first CUDA tensor is made.

    With `mode="observe"` PyTorch's allocator stays and Lowtide only watches, so it can be called at any time.

    Options are keywords, such as `limit="8GiB"`; those in the variable LOWTIDE_CONF win over them.
    A second call with the same options does nothing. Where Lowtide cannot be installed this raises
    RuntimeError, or with `required=False` warns and leaves the allocator as it is.
    """
    _install_for_the_program(given)


def allocator(**given: object) -> AllocatorHandle:
    """As `install`, and returns what `torch.cuda.memory.change_current_allocator` takes."""
    _install_for_the_program(given)
    return AllocatorHandle()


def install_when_cuda_starts() -> None:
    """For `lowtide run`. What the program has chosen for itself by then stands."""
    from lowtide._torch import internals

    def install_unless_chosen() -> None:
        if not _program_has_chosen and not internals.has_another_allocator():
            _install_or_warn(options.resolve({}), takes_over=True)

    internals.when_cuda_starts(install_unless_chosen)
    # C++ code can allocate with no word to Python. An obstacle is reported only if CUDA does start.
    with contextlib.suppress(LowtideError, RuntimeWarning):
        if options.resolve({}).mode != "off":
            checks.require_driver()
            adapter.load(checks.supported_torch()).after_first_use_of_original(
                checks.import_torch().cuda.init
            )


def _install_for_the_program(given: dict[str, object]) -> None:
    global _program_has_chosen
    chosen = options.resolve(given)
    if checks.is_installed() and not _program_has_chosen and not chosen.error:
        _overrule_the_launcher(chosen)
    else:
        _install_or_warn(chosen, takes_over=False)
    _program_has_chosen = True


def _overrule_the_launcher(chosen: core.Options) -> None:
    """The program had only asked about the device, which is when `lowtide run` installed the defaults."""
    try:
        if chosen.mode == "off" or (chosen.mode == "observe") != checks.is_observing:
            raise OptionError("Lowtide cannot be uninstalled.")
        options.apply(chosen, may_replace=True)
        spills.is_on = chosen.spill > 0 and not checks.is_observing
        if spills.is_on:
            from lowtide._torch import patches  # It imports torch.

            patches.prepare_for_paging(adapter.load(checks.supported_torch()))
        if not chosen.tagging:
            switch.off()
    except OptionError as error:
        message = f"{error}\n`lowtide run` installed it when CUDA started. Move lowtide.install() above that."
        warnings.warn(message, RuntimeWarning, stacklevel=4)


def _install_or_warn(chosen: core.Options, *, takes_over: bool) -> None:
    try:
        with _lock:
            _install(options.checked(chosen), takes_over)
        checks.why_not_installed = ""
    except LowtideError as error:
        checks.why_not_installed = str(error).partition("\n")[0].rstrip(".")
        if chosen.required and not (takes_over and chosen.mode == "observe"):  # Watching stops no job.
            raise
        why = "" if chosen.required else " (required:off)"
        warnings.warn(f"{error}\nThe allocator stays as it was{why}.", RuntimeWarning, stacklevel=4)


def _install(chosen: core.Options, takes_over: bool) -> None:
    if checks.is_installed():
        options.apply(chosen)  # Refuses options that differ from those in force.
    elif chosen.mode != "off":
        torch_build = checks.supported_torch()
        checks.require_driver()
        library = adapter.load(torch_build)
        if chosen.mode == "observe":
            observing.require_native_allocator()
            options.apply(chosen)
            observing.start(library, chosen)
        else:
            _replace_the_allocator(library, chosen, takes_over)
        clean_exit.start()
        from lowtide._collecting import failures  # These import torch.
        from lowtide._torch import patches

        patches.notice_backward_passes(library)
        if chosen.spill and not checks.is_observing:
            patches.prepare_for_paging(library)
        failures.start(may_spill=chosen.spill > 0 and not checks.is_observing)
        if chosen.tagging:
            sites.start()
            _tagging.start(library, on_iteration=observing.iteration_hook())
        _recorder.start(os.fsdecode(chosen.record))
    elif takes_over:  # `lowtide run` still records how the job ends.
        _recorder.start(os.fsdecode(chosen.record))


def _replace_the_allocator(library: core.Adapter, chosen: core.Options, takes_over: bool) -> None:
    if not takes_over:
        checks.require_allocator_unused(library)
    options.apply(chosen)
    library.install()
    # NCCL would register a captured buffer as one piece of memory, and fault on one that spans chunks.
    os.environ.setdefault("NCCL_GRAPH_REGISTER", "0")
    neighbours.start()
    sharing.start()
