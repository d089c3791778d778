"""What allocator/bindings/ provides. Failures raise LowtideError. Few make a CUDA call, and say so."""

from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, Literal, Protocol, TypeVar, final, type_check_only

from typing_extensions import Never

from lowtide._types.snapshot import Block, Card, Clock, Counters, Failure, Paging, Pass, Stack, Survey, Tally

_T = TypeVar("_T")

# process.cpp

@type_check_only
class _BoundType(type): ...

@type_check_only
class _Bound(metaclass=_BoundType):
    """What pybind11 gives every class."""

    def __init__(self, *args: Never, **kwargs: Never) -> None: ...

@final
class Options(_Bound):
    @property
    def error(self) -> str:
        """About the first bad setting, or empty. The good ones hold all the same."""
    @property
    def mode(self) -> Literal["moving", "stationary", "fixed", "observe", "off"]: ...
    @property
    def required(self) -> bool: ...
    @property
    def tagging(self) -> bool: ...
    @property
    def spill(self) -> int: ...
    @property
    def has_allocator_options(self) -> bool:
        """Any of those that only Lowtide's own allocator can follow."""
    @property
    def record(self) -> bytes: ...
    def apply(self, may_replace: bool, /) -> None:
        """Other options that are in force are an error. They may be replaced only until a device has them."""

def resolve_options(given: list[tuple[bytes, bytes]], /) -> Options:
    """With LOWTIDE_CONF laid over them."""

def parse_size(text: bytes, /) -> int: ...
def decisions(device: int) -> dict[str, int]: ...
def ignored_errors() -> int: ...
def first_ignored_error() -> str: ...
def contexts() -> list[bool]:
    """Whether this process has one on each visible device. It asks the driver, and makes none."""

def prices() -> dict[str, int]:
    """In microseconds."""

@final
class Adapter(_Bound):
    @property
    def torch_release(self) -> str: ...
    def original_is_in_use(self) -> bool: ...
    def after_first_use_of_original(self, action: Callable[[], object], /) -> None:
        """For one action in a process."""
    def install(self) -> None: ...
    def observe(self) -> None:
        """In place of `install`, once CUDA has started."""
    def on_peak_reset(self, device: int, /) -> None: ...
    def take_explanation(self) -> str:
        """Of the out-of-memory error that PyTorch's allocator is raising on this thread."""

def load_adapter(path: bytes, /) -> Adapter:
    """Raises OSError."""

def neighbour_modules() -> list[str]: ...
def note_import(module: str, /) -> None: ...

@final
class SharedMemory(_Bound):
    """It is unmapped when this goes."""

    @property
    def address(self) -> int: ...

def open_shared(device: int, peers: list[int], handle: bytes, /) -> SharedMemory:
    """For a process that has another allocator. It waits for the sender."""

# accounts.cpp

def used_devices() -> list[Counters]: ...
def set_alarm(tick: int = 0, snooze: int = 0, seconds: float = 0) -> None:
    """For `on_iteration`: see alarm.h. With no arguments, it rings at each iteration."""

def is_in_band(device: int, /) -> bool: ...
def set_band(device: int, fall: int, rise: int, /) -> None:
    """Around its live bytes of now."""

def true_up() -> None:
    """Corrects observed counters from PyTorch's own. It may wait, so only the program's calls lead here."""

def read_clock() -> Clock: ...
def count_manual_step(number: int | None, /) -> bool:
    """Whether the alarm rings."""

def survey(most_owners: int, may_be_old: bool, since: tuple[int, int] | None, /) -> Survey:
    """Unsorted, and its leaks have no sites yet."""

def is_steady() -> bool:
    """Whether a survey that may be old would find no growth but caches, and change no sampling."""

def held_by(pattern: bytes, /) -> list[tuple[int, int, str]]:
    """For each device: what the owners that match hold there, and the largest of them."""

def forget_lifetimes() -> None: ...
def close_ledgers() -> None: ...

# calls.cpp

@type_check_only
class Helpers(Protocol):
    """What the calls of modules and optimizers need Python for. What these raise reaches the program."""

    name_new: Callable[..., object]  # a module, and the one that calls it or None
    structure_of: Callable[..., object]  # a module
    step_was_skipped: Callable[..., object]  # the model, and a list with the lead optimizer if there is one
    assign_state: Callable[..., object]  # a state, how many entries are new, and whether it had stepped
    on_iteration: Callable[..., object]

def start_tagging(adapter: Adapter, helpers: Helpers, tensor_base: type, /) -> None: ...
def stop_tagging() -> None: ...
def forget_the_lead() -> None:
    """The next model that is called sets the pace, and so does the next optimizer that steps."""

def is_tagging() -> bool: ...
def tag_module_calls(function: object, /) -> bool:
    """False unless it was given a Python function."""

def name_module(module: object, name: str, root: object, is_region: bool, /) -> None: ...
def place_of(module: object, /) -> tuple[str, object] | None:
    """Its name and its root, while that lives."""

def are_named_parts(modules: list[Any], /) -> bool: ...
def named_modules() -> list[Any]: ...
def models_in_use() -> list[Any]: ...
def oldest_running_call() -> int: ...
def enter_scope(name: str, may_grow: bool, /) -> None: ...
def leave_scope(name: str, may_grow: bool, /) -> None: ...

# steps.cpp

def tag_steps(function: object, /) -> bool: ...
def count_skipped_steps(function: object, /) -> bool: ...
def note_optimizer(optimizer: object, /) -> None: ...
def has_optimizer() -> bool: ...
def optimizers_in_use() -> list[Any]: ...

# tensors.cpp. These give a tensor's block its kind, and to the module if that has a name.

def blocks_of_sparse(tensor: object, base: type, /) -> list[int]: ...
def gradient_of(tensor: object, base: type, device: int, /) -> Any:
    """None on a thread that may not read the gradients of the tensor's device: see trainers.h."""

def count_gradient_assignments(field: object, /) -> None: ...
def free_nodes_without_recursion(any_node: type, types: list[type], /) -> None: ...
def notice_backward_passes(method: object, adapter: Adapter, /) -> None: ...
def claim_parameter(tensor: object, module: object, /) -> None: ...
def claim_state(tensor: object, module: object, may_grow: bool, may_be_paged: bool, /) -> None: ...

# addresses.cpp
def know_address_takers(by_use: list[list[str]], /) -> None: ...
def noticing_exchange_table(table: object, is_read_only: bool, /) -> object: ...
def notice_taken_addresses(
    adapter: Adapter, tensor: type, storage: type, to_dlpack: object, to_versioned_dlpack: object, /
) -> None: ...
def keep_address(tensor_or_storage: object, /) -> None: ...
def prepare_to_swap(tensor: object, /) -> None: ...
def paging_summary(device: int, /) -> Paging: ...

# passes.cpp

def tally(device: int, /) -> Tally: ...
def tally_at_peak(device: int, /) -> Tally: ...
def tally_at_highest(device: int, /) -> Tally: ...
def sites_at_highest(device: int, /) -> dict[int, int]:
    """The bytes of each site at the run's highest peak."""

def owners_in_pass(device: int, /) -> set[str]: ...
def take_highest_passes(device: int, /) -> list[Pass]:
    """Of each stretch of steps since the last call. The last one's stretch is still open."""

def step_peak(device: int, /) -> int: ...
def current_pass(device: int, /) -> Pass: ...
def fitted_passes(device: int, most: int = ...) -> list[Pass]:
    """The latest of each sort, oldest first."""

def last_pass_that_spilled(device: int, /) -> Pass | None: ...
def spilled_blocks(device: int, /) -> list[Block]: ...
def largest_blocks(device: int, most: int, /) -> list[Block]: ...

# failures.cpp

def card(device: int, /) -> Card:
    """It asks the driver."""

def start_advising(
    collect: Callable[[Failure], bool], explain: Callable[[Failure], str], on_spill: Callable[[], object], /
) -> None:
    """Two run on a thread of their own, while the one that failed waits. The main thread runs the third."""

def stop_advising() -> None: ...

# heap.cpp

@final
class HeapMap(_Bound):
    @property
    def has_sampled(self) -> bool: ...
    def dead(self) -> list[Any]:
        """What only a cycle keeps, and leads to something wanted."""
    def renew_dead(self, looks_far: bool, /) -> tuple[list[tuple[object, object]], list[Any]]:
        """Leaves the dead for `gc.collect(0)`. Returns their finalisers, and those that are wanted."""
    def leads_nowhere(self, target: object, /) -> bool: ...

@final
class Census(_Bound):
    @property
    def classes(self) -> dict[str, tuple[int, int]]:
        """The count and the bytes of each."""
    @property
    def containers(self) -> dict[int, tuple[int, int]]:
        """By id, the length of each long one, and the bytes that are reached through it."""
    @property
    def instances(self) -> list[tuple[Any, float]]:
        """Each with how many it stands for."""

def take_census(roots: list[list[Any]], wanted: tuple[type, ...], /) -> Census: ...
def map_heap(classes: tuple[type, ...], ids: set[int], is_thorough: bool, /) -> HeapMap: ...
def instances_of(base: type, among_newest: int = ...) -> list[Any]: ...
def finalisers_of(objects: list[object], /) -> list[tuple[object, object]]:
    """Each object whose end would run code, with its callback, or with None for a finaliser."""

def restore_collection_counts(young: int, middle: int, /) -> None: ...
def bring_young_objects_back() -> None: ...
def variables_of(frame: FrameType, /) -> list[tuple[Any, Any]]: ...
def start_thread(body: Iterator[tuple[list[int], float]], /) -> None: ...
def make_uninterrupted(function: Callable[..., object], /) -> bool: ...
def untraced(function: Callable[..., _T], /, *arguments: object) -> _T: ...
def alone(seconds: float, function: Callable[..., _T], /, *arguments: object) -> _T: ...
def not_alone(function: Callable[..., _T], /, *arguments: object) -> _T: ...

# host.cpp

@final
class HostLimits(_Bound):
    def __init__(self, process: str) -> None:
        """`process` is a folder such as /proc/self."""
    def read(self) -> list[tuple[int, int, str]]:
        """Each limit, what is available under it, and `machine` or `cgroup`."""
    def oom_kills(self) -> int: ...

def host_can_spare() -> int: ...

# sites.cpp

def read_sites(may: bool, /) -> None: ...
def sample_suspects_from(size: int | None, /) -> None: ...
def sample_growth(device_bits: int, /) -> None: ...
def growth_by_site(device: int, /) -> dict[int, int]: ...
def stack_of_site(site: int, /) -> Stack: ...

# replay.cpp

@final
class Outcome(_Bound):
    @property
    def peak_reserved(self) -> int: ...
    @property
    def moves(self) -> int: ...
    @property
    def waits(self) -> int: ...
    @property
    def spills(self) -> int: ...
    @property
    def peak_spilled(self) -> int: ...
    @property
    def peak_pinned(self) -> int: ...

def replay(
    trace: bytearray, streams: list[int], launch: int, fraction: float, spill: int, /
) -> Outcome | None:
    """On an allocator of its own for device 0. None if it needs more than that fraction of the card."""
