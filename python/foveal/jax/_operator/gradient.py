"""Joins the forward and the backward pass into one differentiable function."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from functools import partial
from typing import Any, NoReturn, TypeAlias

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.custom_derivatives import SymbolicZero

from foveal.jax._collectives import vary_alike
from foveal.jax._operator.call import DIFFERENTIABLE, PRIMAL_OF, Arrays, Call, keys_and_values
from foveal.jax._operator.mapping import mappable
from foveal.jax._operator.sharding import launch_sharded

OUT_NAME = "foveal_out"
LSE_NAME = "foveal_lse"

# The saved arrays, and the gradients to compute: as keys, which JAX keeps static.
_Residuals: TypeAlias = tuple[Arrays, dict[str, None]]

checkpoint_alias: ContextVar[str | None] = ContextVar("checkpoint_alias", default=None)


@contextlib.contextmanager
def also_named(name: str) -> Iterator[None]:
    """For adapters: calls that are traced within give `out` and `lse` this checkpoint name too."""
    token = checkpoint_alias.set(name)
    try:
        yield
    finally:
        checkpoint_alias.reset(token)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _run(call: Call, operands: Arrays) -> Arrays:
    if call.ring is not None:
        return call.ring(call, operands)
    return mappable(launch_sharded, call)(operands)


@_run.defjvp
def _refuse_second_derivative(*_: Any) -> NoReturn:
    raise NotImplementedError(
        "foveal.jax.attention has no double backward: its gradients cannot be differentiated"
    )


def differentiated_e4m3(name: str) -> ValueError:
    return ValueError(
        f"{name} has dtype float8_e4m3fn and is differentiated, but that cannot hold a gradient; "
        "expected 16-bit input with fp8=True"
    )


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend(call: Call, operands: Arrays) -> Arrays:
    return _run(call, operands)


def _forward(call: Call, primals: dict[str, Any]) -> tuple[Arrays, _Residuals]:
    operands = {name: primal.value for name, primal in primals.items()}
    encoded = operands["q"].dtype == jnp.float8_e4m3fn
    if encoded and (
        moved := [name for name in "qkv" if name in primals and primals[name].perturbed]
    ):
        raise differentiated_e4m3(moved[0])
    results = _run(call, operands)
    # Named here, since a policy has to save the very values that the backward pass reads.
    kept = {
        "out": checkpoint_name(results["out"], OUT_NAME),
        "lse": checkpoint_name(results["lse"], LSE_NAME),
    }
    if call.alias is not None:
        kept = {name: checkpoint_name(x, call.alias) for name, x in kept.items()}
    perturbed = (name for name in DIFFERENTIABLE if name in primals and primals[name].perturbed)
    wanted = dict.fromkeys(f"d{name}" for name in ("q", *keys_and_values(primals), *perturbed))
    return results | kept, (operands | kept, wanted)


def _backward(
    call: Call, residuals: _Residuals, cotangents: dict[str, Any]
) -> tuple[dict[str, Any]]:
    saved, wanted = residuals
    dout, dlse = cotangents["out"], cotangents["lse"]
    seeds = {"dout": jnp.zeros_like(saved["out"]) if isinstance(dout, SymbolicZero) else dout}
    if not isinstance(dlse, SymbolicZero):
        seeds["dlse"] = dlse
    results = _run(call._replace(direction="backward", results=tuple(wanted)), saved | seeds)
    inputs = dict.fromkeys(name for name in saved if name not in call.results)
    gradients = {PRIMAL_OF[name]: gradient for name, gradient in results.items()}
    return (inputs | {n: x for n, x in gradients.items() if saved[n].dtype != jnp.float8_e4m3fn},)


_attend.defvjp(_forward, _backward, symbolic_zeros=True)


@partial(jax.jit, static_argnums=0)
def foveal_attention(call: Call, operands: Arrays) -> Arrays:
    """The results of a validated forward `call`."""
    results = _attend(call, vary_alike(operands))
    if "max_logit" in results:
        results["max_logit"] = jax.lax.stop_gradient(results["max_logit"])
    return results
