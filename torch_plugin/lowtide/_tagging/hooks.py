"""Global module and optimizer hooks. Hooks on each module would switch off fused inference paths.

Each returns at once while torch.compile traces it, so it adds nothing to a graph and no break. A fault inside
one switches accounting off; only the listeners' own warnings may reach the program.
"""

import functools
import sys
from collections.abc import Callable
from types import FrameType, ModuleType
from typing import Any

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling
from torch.nn.modules import module as torch_module
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from lowtide._tagging import iterations, manual, names, native, optimizer_state
from lowtide._tagging.names import entries
from lowtide._tagging.native import CLOSURE, MODULE, NO_OWNER, OPTIMIZER

_Arguments = tuple[tuple[Any, ...], dict[str, Any]]
_CALLERS = (torch_module.__file__, sys.modules[Optimizer.__module__].__file__, __file__)
# Models call some modules that are not their own, in every layer. Walking the stack for each would cost 2% of
# a step, so once one has been found inside another module, it is taken to be for this many calls.
_UNCHECKED_CALLS = 15

# Bound once, since these two run for every module call.
_enter_if_part: Callable[[nn.Module], bool]
_leave_if_named: Callable[[nn.Module], bool]


def register() -> None:
    global _enter_if_part, _leave_if_named
    assert native.adapter is not None
    _enter_if_part = native.adapter.enter_if_part
    _leave_if_named = native.adapter.leave_if_named
    native.on_switch_off.append(entries.clear)
    manual._is_compiling = is_dynamo_compiling
    hooks = (_before_forward, _after_forward, _before_step, _after_step, _count_skipped_step)
    for function in (*hooks, manual.step, manual.scope.__enter__, manual.scope.__exit__):
        _never_compile(function)
    torch_module.register_module_forward_pre_hook(_before_forward)
    torch_module.register_module_forward_hook(_after_forward, always_call=True)
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)
    _hide_from_compile_warning()
    _watch_grad_scaler()
    _watch_compiled_modules()


def stop_if_cuda_is_lost() -> None:
    """In a forked child, such as a DataLoader worker, that can no longer use the GPU."""
    if torch.cuda._is_in_bad_fork():
        native.switch_off(None)


def _never_compile(function: Callable[..., object]) -> None:
    """Around a graph break torch.compile takes up every frame that starts, and would take these."""
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))


def _before_forward(module: nn.Module, _arguments: object) -> None:
    if is_dynamo_compiling() or _enter_if_part(module) or (adapter := native.adapter) is None:
        return
    try:
        entry = entries.get(id(module))
        if entry is None or entry.is_root:
            if entry and entry.unchecked_calls and adapter.is_inside(MODULE):
                entry.unchecked_calls -= 1
            else:
                _leave_what_was_interrupted(adapter, modules=1, steps=0)
                entry = entry or names.name_new(module, adapter.current_owner())
                if entry:
                    entry.unchecked_calls = _UNCHECKED_CALLS if adapter.is_inside(MODULE) else 0
        if not (entry and adapter.enter_module(entry.owner) and iterations.on_outermost_call(module, entry)):
            return
    except Exception as error:
        return native.switch_off(error)
    iterations.notify()


def _after_forward(module: nn.Module, _arguments: object, _output: object) -> None:
    if not is_dynamo_compiling():
        _leave_if_named(module)


def _before_step(
    _optimizer: Optimizer, arguments: tuple[Any, ...], keywords: dict[str, Any]
) -> _Arguments | None:
    if is_dynamo_compiling() or (adapter := native.adapter) is None:
        return None
    try:
        _leave_what_was_interrupted(adapter, modules=0, steps=1)
        adapter.enter(OPTIMIZER, NO_OWNER)
        # Lightning and L-BFGS run the whole of forward and backward inside the step.
        if callable(keywords.get("closure")):
            return arguments, {**keywords, "closure": _Closure(keywords["closure"])}
        if len(arguments) == 2 and isinstance(arguments[1], _FUNCTIONS):
            return (arguments[0], _Closure(arguments[1])), keywords
    except Exception as error:
        native.switch_off(error)
    return None


def _after_step(optimizer: Optimizer, _arguments: object, _keywords: object) -> None:
    if is_dynamo_compiling() or (adapter := native.adapter) is None:
        return
    try:
        adapter.leave(OPTIMIZER, NO_OWNER)
        optimizer_state.assign_new(optimizer)
        if adapter.is_inside(OPTIMIZER) or not iterations.on_optimizer_step(optimizer):
            return
    except Exception as error:
        return native.switch_off(error)
    iterations.notify()


_FUNCTIONS = (type(register), functools.partial)


class _Closure:
    """Runs the program's own code outside the optimizer's phase, and otherwise stands for it."""

    def __init__(self, closure: Callable[..., object]) -> None:
        self.__wrapped__ = closure

    def __call__(self, *arguments: object, **keywords: object) -> object:
        if is_dynamo_compiling():
            return self.__wrapped__(*arguments, **keywords)
        native.enter(CLOSURE)
        try:
            return self.__wrapped__(*arguments, **keywords)
        finally:
            native.leave(CLOSURE)

    def __getattr__(self, name: str) -> object:
        return getattr(self.__dict__.get("__wrapped__"), name)


def _leave_what_was_interrupted(adapter: ModuleType, modules: int, steps: int) -> None:
    """Ctrl-C skips a module's last hook, and any exception an optimizer's. The Python stack knows what is
    really running; `modules` and `steps` are the calls on it that are only now starting."""
    if adapter.is_inside(MODULE) and not _has_more_calls("_call_impl", than=modules):
        adapter.leave_all(MODULE)
    if adapter.is_inside(OPTIMIZER) and not _has_more_calls("wrapper", than=steps):
        adapter.leave_all(OPTIMIZER)


def _has_more_calls(function: str, than: int) -> bool:
    frame: FrameType | None = sys._getframe(3)  # past the hook
    while frame is not None and than >= 0:
        code, frame = frame.f_code, frame.f_back
        than -= code.co_name == function and code.co_filename in _CALLERS
    return than < 0


def _hide_from_compile_warning() -> None:
    """torch.compile warns that global hooks also fire for its wrapper. These expect to."""
    has_any = torch_module._has_any_global_hook
    ours = (_before_forward, _after_forward)

    @functools.wraps(has_any)
    def has_others() -> bool:
        if torch_module._global_backward_pre_hooks or torch_module._global_backward_hooks:
            return True
        hooks = (
            *torch_module._global_forward_pre_hooks.values(),
            *torch_module._global_forward_hooks.values(),
        )
        return any(hook not in ours for hook in hooks)

    torch_module._has_any_global_hook = has_others


def _watch_compiled_modules() -> None:
    """`module.compile()` compiles the call with its hooks inside, so they need calling from outside it."""
    compile_in_place = nn.Module.compile

    @functools.wraps(compile_in_place)
    def compile_and_watch(self: nn.Module, *arguments: Any, **keywords: Any) -> None:
        compile_in_place(self, *arguments, **keywords)
        compiled = self._compiled_call_impl
        assert compiled is not None

        def _call_impl(*arguments: Any, **keywords: Any) -> Any:
            try:
                _before_forward(self, arguments)
                return compiled(*arguments, **keywords)
            finally:
                _after_forward(self, arguments, None)

        self._compiled_call_impl = _call_impl

    nn.Module.compile = compile_and_watch  # type: ignore[method-assign]


def _watch_grad_scaler() -> None:
    """On an overflow GradScaler does not call the optimizer at all, so no hook sees that iteration end."""
    step = torch.amp.GradScaler.step

    @functools.wraps(step)
    def counted_step(self: Any, optimizer: Optimizer, *arguments: Any, **keywords: Any) -> Any:
        if is_dynamo_compiling():
            return step(self, optimizer, *arguments, **keywords)
        steps_before = iterations.optimizer_steps
        result = step(self, optimizer, *arguments, **keywords)
        _count_skipped_step(optimizer, steps_before)
        return result

    torch.amp.GradScaler.step = counted_step  # type: ignore[method-assign]


def _count_skipped_step(optimizer: Optimizer, steps_before: int) -> None:
    try:
        if native.adapter is not None and iterations.optimizer_steps == steps_before:
            iterations.on_optimizer_step(optimizer)
    except Exception as error:
        native.switch_off(error)
