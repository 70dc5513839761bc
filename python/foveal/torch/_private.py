"""Every private PyTorch name that Foveal uses. Each has a fallback for a release that lacks it."""

import collections
import contextlib
import dataclasses
import pkgutil
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

_Function = TypeVar("_Function", bound=Callable[..., Any])


def _find(name: str, fallback: Any = None) -> Any:
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        return fallback


def disable_dynamo(function: _Function) -> _Function:
    """`torch.compiler.disable` imports Dynamo at once, which takes a second or two."""
    disabled: _Function = _find("torch._compile:_disable_dynamo", torch.compiler.disable)(function)
    return disabled


@contextlib.contextmanager
def _without_keys(keys: torch.DispatchKeySet) -> Iterator[None]:
    guard = torch.ExcludeDispatchKeyGuard(keys)  # type: ignore[attr-defined]
    try:
        yield
    finally:
        del guard


without_keys = _find("torch._C:_ExcludeDispatchKeyGuard", _without_keys)

# These save host time on each call.
current_device = _find("torch._C:_cuda_getDevice", torch.cuda.current_device)
current_stream = _find(
    "torch._C:_cuda_getCurrentRawStream", lambda gpu: torch.cuda.current_stream(gpu).cuda_stream
)
may_autocast = _find("torch._C:_is_any_autocast_enabled", lambda: True)
# Inductor's allocators, which take a shape, strides and a dtype. Or None.
empty_on_cpu = _find("torch._C:_dynamo.guards._empty_strided_cpu")
empty_on_current_gpu = _find("torch._C:_dynamo.guards._empty_strided_cuda")

_included_keys = _find("torch._C:_dispatch_tls_local_include_set")
_is_profiling = _find("torch._C:_autograd._profiler_enabled", lambda: True)
_USUAL_KEYS = (
    torch.DispatchKeySet(torch.DispatchKey.BackendSelect)
    | torch.DispatchKeySet(torch.DispatchKey.ADInplaceOrView)
).raw_repr()


def may_be_observed() -> bool:
    """Whether a dispatch mode, a functorch transform, a tracer or the profiler may be active."""
    return not _included_keys or _included_keys().raw_repr() != _USUAL_KEYS or _is_profiling()


_transform_stack = _find("torch._C:_functorch.get_interpreter_stack", lambda: None)


def transforms() -> tuple[str, ...]:
    """Those of `torch.func` that are active, such as "Vmap" and "Grad". Without the private name
    there are none, and PyTorch itself refuses to differentiate the call."""
    return tuple(level.key().name for level in _transform_stack() or ())


# `torch.compiler.assume_constant_result` without importing Dynamo, which guards on the transforms.
vars(transforms)["_dynamo_marked_constant"] = True


# Without it, `torch.export.save` refuses a program that has the named tuple among its inputs.
name_for_export = _find("torch.utils._pytree:_register_namedtuple", lambda *_, **__: None)


_register_node = _find("torch.utils._pytree:register_pytree_node", lambda *_, **__: None)
_attribute_key = _find("torch.utils._pytree:GetAttrKey", str)


def register_with_one_leaf(kind: type, leaf: str, name: str) -> None:
    """Makes a dataclass a pytree whose fields after the first, `leaf`, are static. With
    `torch.export.register_dataclass` they would be leaves, which `vmap` refuses."""

    def static(node: Any) -> list[Any]:
        return [getattr(node, field.name) for field in dataclasses.fields(kind)[1:]]

    _register_node(
        kind,
        lambda node: ([getattr(node, leaf)], static(node)),
        lambda leaves, rest: kind(*leaves, *rest),
        serialized_type_name=name,
        flatten_with_keys_fn=lambda node: (
            [(_attribute_key(leaf), getattr(node, leaf))],
            static(node),
        ),
    )


def may_be_in_forward_mode() -> bool:
    return getattr(torch.autograd.forward_ad, "_current_level", 0) >= 0


def version_of(x: Tensor) -> object:
    """A write in place changes it. The fallback differs on every call. Not for inference mode."""
    return getattr(x, "_version", object())


def _assert_with_a_sync(condition: Tensor, message: str) -> None:
    if not condition:
        raise RuntimeError(message)


assert_async = _find("torch:_assert_async", _assert_with_a_sync)


def mark_static_address(x: Tensor) -> None:
    """Without it, `torch.compile` uses no CUDA graph for a function that writes to `x`."""
    _find("torch._dynamo:mark_static_address", lambda *_, **__: None)(x, guard=False)


def _default_group_named(name: str) -> "dist.ProcessGroup":
    if dist.group.WORLD is None or name != dist.group.WORLD.group_name:
        raise RuntimeError(
            f"PyTorch {torch.__version__} cannot find process group {name!r} by name; expected the "
            "default group, or no torch.compile around a collective matmul and no pickled cp"
        )
    return dist.group.WORLD


group_named = _find("torch._C:_distributed_c10d._resolve_process_group", _default_group_named)

# Keeps a callback alive until the running backward pass ends, or else until 16 more have come.
keep_during_backward = _find(
    "torch.autograd:Variable._execution_engine.queue_callback", collections.deque(maxlen=16).append
)


def map_symmetric_workspace(group_name: str, size: int) -> str | None:
    """Why it failed, if it did. The import also registers `torch.ops.symm_mem`'s matmuls."""
    try:
        name = "torch.distributed._symmetric_memory:get_symm_mem_workspace"
        pkgutil.resolve_name(name)(group_name, size)
    except (ImportError, AttributeError, RuntimeError) as error:
        return repr(error)
    return None


def in_function_forward() -> bool:
    """Whether the `forward` of an `autograd.Function` is running, which turns forward mode off."""
    return not (_forward_mode_is_on() or torch.is_inference_mode_enabled())


_forward_mode_is_on = _find("torch._C:_is_fwd_grad_enabled", lambda: True)


def allowing_side_effects(function: Callable[..., Any], *args: Any) -> None:
    """Calls it in a checkpointed region of a compiled graph, which otherwise refuses them."""
    name = "_disable_side_effect_safety_checks_for_current_subtracer"
    getattr(torch._dynamo.utils, name, lambda *_: function(*args))(function, *args)


def is_checkpoint_operator(function: object) -> bool:
    """Whether it is what Dynamo turns `torch.utils.checkpoint` into."""
    return getattr(function, "__name__", None) in ("checkpoint", "tag_activation_checkpoint")


def is_varlen_operator(function: object) -> bool:
    """Whether it is what `varlen_attn` calls. Importing that module would import Dynamo."""
    return getattr(function, "__name__", None) == "_varlen_attn"


def wrap_checkpointed_functions(wrap: Callable[[Any], Any]) -> None:
    """From now on, `torch.utils.checkpoint` hands `wrap` each function that it will recompute."""
    reentrant = pkgutil.resolve_name("torch.utils.checkpoint:CheckpointFunction")
    forward = reentrant.forward
    reentrant.forward = staticmethod(lambda ctx, run, *rest: forward(ctx, wrap(run), *rest))
    # Without it, checkpointing raises that the recomputation has saved other tensors.
    if frame := _find("torch.utils.checkpoint:_CheckpointFrame"):
        init = frame.__init__
        frame.__init__ = lambda self, run, *rest, **named: init(self, wrap(run), *rest, **named)
