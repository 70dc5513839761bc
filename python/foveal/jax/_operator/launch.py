"""One pass on one device, as a custom call to the C++ library.

It is a primitive because the workspace's size, padding and some errors depend on the platform,
which JAX knows only when it lowers a program.
"""

from __future__ import annotations

from collections import namedtuple
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import mlir
from jax.sharding import PartitionSpec

from foveal import _core
from foveal._arguments import Options, RingStepRows, argument_of, unknown_dtype
from foveal.jax._operator.call import AXES, Arrays, Call, so_far

_Inputs = namedtuple("_Inputs", _core.INPUT_NAMES)  # type: ignore[misc]
_DEVICE = {"cpu": -1, "cuda": 0, "rocm": _core.FIRST_ROCM_DEVICE}
_HEAD_MULTIPLE = {"cpu": 1, "cuda": 8, "rocm": 8}


def described(name: str, array: jax.Array, platform: str) -> _core._Tensor:
    """Its shape and dtype, for C++ to validate."""
    dtype = _core.DType.__members__.get(array.dtype.name)
    if dtype is None:
        raise unknown_dtype(argument_of(name), array.dtype)
    if any(map(jax.export.is_symbolic_dim, array.shape)):
        raise ValueError(
            f"{name} has the symbolic shape {list(array.shape)}; expected fixed sizes, which "
            "the workspace depends on. Export one program for each shape"
        )
    return 0, dtype, _DEVICE[platform], array.shape, (0,) * array.ndim


def problem(
    operands: Arrays, options: Options, platform: str, ring_step: tuple[int, int] | None = None
) -> _core.Problem:
    """Validates a call from its shapes and dtypes."""
    inputs = _Inputs._make(
        described(name, operands[name], platform) if name in operands else None
        for name in _core.INPUT_NAMES
    )
    pieces = 0, _core.DType.int32, _DEVICE[platform], (1, 2), (2, 1)
    return _core.Problem(inputs, options, ring_step and RingStepRows(pieces, pieces, *ring_step))


def launch(call: Call, operands: Arrays) -> Arrays:
    results = _primitive.bind(*operands.values(), call=call, names=tuple(operands))
    return dict(zip(call.results, results, strict=True))


def _result_avals(*avals: Any, call: Call, names: tuple[str, ...]) -> list[Any]:
    operands = dict(zip(names, avals, strict=True))
    # Results vary over the same axes of a shard_map as q does.
    q = operands["q"]
    sharding = q.sharding.update(spec=PartitionSpec())
    return [
        q.update(shape=result.shape, dtype=result.dtype, sharding=sharding, weak_type=False)
        for result in call.result_types(operands).values()
    ]


def _lower(platform: str, *arrays: jax.Array, call: Call, names: tuple[str, ...]) -> list[Any]:
    operands = dict(zip(names, arrays, strict=True))
    multiple = _HEAD_MULTIPLE[platform]
    wanted = call.result_types(operands)
    dim = operands["q"].shape[-1]
    if dim % multiple and call.options.scale is None:
        call = call._replace(options=call.options._replace(scale=dim**-0.5))
    if size := call.options.value_dim:  # More of k's columns pad it, and their dout is zero.
        call = call._replace(options=call.options._replace(value_dim=size + -size % multiple))

    def padded(name: str, array: jax.Array) -> jax.Array:
        if not any(axis.startswith("dim") for axis in AXES[name]):
            return array
        missing = -array.shape[-1] % multiple
        return jnp.pad(array, [(0, 0)] * (array.ndim - 1) + [(0, missing)]) if missing else array

    results = _custom_call(platform, call, {name: padded(name, x) for name, x in operands.items()})
    return [results[name][..., : result.shape[-1]] for name, result in wanted.items()]


def _custom_call(platform: str, call: Call, operands: Arrays) -> Arrays:
    checked = problem(operands, call.options, platform, call.ring_step)
    size = getattr(checked, f"{call.direction}_workspace_bytes")()
    results = call.result_types(operands) | {"workspace": jax.ShapeDtypeStruct([size], jnp.uint8)}
    # src/bindings/xla.cpp finds options and buffers by these names.
    attributes = call.options._asdict()
    for buffers in (operands, results):
        attributes |= {name: position for position, name in enumerate(buffers)}
    aliases = {}
    if call.ring_step:
        attributes["stride"], attributes["total"] = call.ring_step
        aliases = {attributes[so_far(name)]: attributes[name] for name in call.results}
    arrays = jax.ffi.ffi_call(
        f"foveal_{call.direction}", list(results.values()), input_output_aliases=aliases
    )(
        *operands.values(),
        **{name: attribute(value) for name, value in attributes.items() if value is not None},
    )
    return dict(zip(results, arrays, strict=True))


def attribute(value: object) -> Any:
    """A number in the width that C++ reads, whatever `jax_enable_x64` says."""
    if isinstance(value, (bool, str)):
        return value
    return np.int64(value) if isinstance(value, int) else np.float64(value)  # type: ignore[arg-type]


def _register() -> Primitive:
    if not hasattr(_core, "xla_handlers"):
        raise ImportError(
            "Foveal was built without jaxlib's headers, which foveal.jax needs. Install it again, "
            "with build isolation or after installing JAX"
        )
    primitive = Primitive("foveal_attention")
    primitive.multiple_results = True
    primitive.def_abstract_eval(_result_avals)
    # Reached only under jax.disable_jit().
    primitive.def_impl(jax.disable_jit(False)(jax.jit(primitive.bind, static_argnames=_STATIC)))
    for platform, xla_name in (("cpu", "cpu"), ("cuda", "CUDA"), ("rocm", "ROCM")):
        for direction, handler in _core.xla_handlers(platform).items():
            jax.ffi.register_ffi_target(f"foveal_{direction}", handler, platform=xla_name)
        rule = mlir.lower_fun(partial(_lower, platform), multiple_results=True)
        mlir.register_lowering(primitive, rule, platform=platform)
    return primitive


_STATIC = ("call", "names")
_primitive = _register()
