"""Checks the Python types of `attention`'s arguments, for every front end.

The rules on values live in C++.
"""

import dataclasses
import math
import numbers
import os
from collections.abc import Callable
from typing import Any, Generic, Literal, NamedTuple, TypeAlias, TypedDict, TypeVar

INT64_MAX = 2**63 - 1
LARGEST_SIZES = 576, 512  # D and Dv.
_FLOAT32_MAX = 2.0**128 - 2.0**104
DOCUMENT_ARRAYS = tuple(
    f"{name}_{side}" for name in ("cu_seqlens", "seqlens", "segment_ids") for side in "qk"
)
FP8_SCALES = ("q_scale", "k_scale", "v_scale")
BLOCK_COLUMNS = 32  # Of one MX scale.
MASK_ARRAYS = ("mask", "mask_query", "mask_key")
_FP8_FORMS = "True, False, or (q_scale, k_scale, v_scale) for float8_e4m3fn input"
NO_ALIBI_GRADIENT = (
    "alibi is differentiated, but its slopes get no gradient and so will not learn. To learn them, "
    "pass -slopes * abs(distance) as bias. To keep them fixed, pass {}"
)
# For every call of the process, so that they reach those that an adapter makes.
ALWAYS_INVARIANT = os.environ.get("FOVEAL_INVARIANT", "") not in ("", "0")
ALWAYS_PRECISE = os.environ.get("FOVEAL_PRECISE", "") not in ("", "0")

Window: TypeAlias = tuple[int | None, int | None] | None
Align: TypeAlias = Literal["end", "start"]
Backend: TypeAlias = Literal["cpu", "hopper", "portable"] | None
_Array_co = TypeVar("_Array_co", covariant=True)


class Spans(NamedTuple, Generic[_Array_co]):
    """A `mask` of half-open `(begin, end)` ranges of storage rows, int32 or int64.

    Each array has q's batch axis, if q has one. Ranges may be empty, overlap, reach outside the
    tensor, and come in any order. A side that is None hides nothing.
    """

    query: _Array_co | None = None
    """`[..., Sq, n, 2]`, with `n` 1 or 2: a query sees only the keys in one of its ranges."""
    key: _Array_co | None = None
    """`[..., Sk, 2]`: a key is seen only by the queries in its range."""


@dataclasses.dataclass(frozen=True, eq=False)
class Selection(Generic[_Array_co]):
    """For `select`: each query sees only the blocks of keys that its list names.

    As a pytree, its only leaf is `indices`, and the block sizes are static.
    """

    indices: _Array_co
    """`[..., ceil(Sq / query_block), G, K]`, int32 or int64, where `G` is 1 or `Hkv`. A list holds
    each index at most once, in any order. One that is negative, or past the end of the query's
    document, names nothing."""
    key_block: int = 1
    """A power of two up to 128. Index `n` is the keys from `n * key_block` on, counted from the
    document's first key."""
    query_block: int = 1
    """A power of two up to 128. That many consecutive storage rows share a list."""


class Options(NamedTuple):
    """The arguments of `attention` that are not tensors, as C++ reads them by name.

    The PyTorch operator's schema and XLA's attributes follow from this. A new option goes last,
    since exported PyTorch programs pass them by position.
    """

    causal: bool = False
    window_left: int = -1
    window_right: int = -1
    chunk: int | None = None
    keep_first: int = 0
    align: str = "end"
    fp8: bool = False
    scale: float | None = None
    softcap: float | None = None
    dropout: float = 0.0
    seed: int = 0
    batch_offset: int = 0
    head_offset: int = 0
    backend: str | None = None
    deterministic: bool = False
    raw_max_logit: bool = False
    value_dim: int | None = None
    invariant: bool = False
    precise: bool = False
    key_block: int = 1
    query_block: int = 1


class Keywords(TypedDict, total=False):
    """For type checkers: the keywords of `attention` that have one type in every front end."""

    causal: bool
    window: Window
    chunk: int | None
    keep_first: int
    align: Align
    scale: float | None
    softcap: float | None
    dropout: float
    deterministic: bool
    backend: Backend
    raw_max_logit: bool
    value_dim: int | None
    invariant: bool
    precise: bool


class RingStepRows(NamedTuple):
    """Makes a call one ring step of context parallelism. src/api/ring_step.h defines the fields."""

    query_pieces: Any
    key_pieces: Any
    stride: int
    total: int
    accumulator: Any = None
    keys_met: Any = None
    segments: Any = None
    corrections: Any = None


def argument_of(field: str) -> str:
    """What the caller knows one of the operator's tensors as."""
    name = field.removesuffix("_q").removesuffix("_k")
    return name.replace("mask_", "mask.").replace("select_", "select.")


def unknown_dtype(name: str, dtype: object) -> ValueError:
    """The error for a dtype that C++ has no name for."""
    floats = "bfloat16 or float16, or on a CPU also float32 or float64"
    accepted = floats if name in ("q", "k", "v", "sink", "alibi") else "int32 or int64"
    if name in ("q", "k", "v"):
        accepted += "; or float8_e4m3fn with its scales in fp8"
    if name == "bias":
        accepted = "float32 or q's dtype, with -inf for a hidden key"
    if name == "mask":
        accepted = "bool, with True visible, or spans. Pass an additive mask as bias"
    return ValueError(f"{name} has dtype {dtype}; expected {accepted}")


def is_block_scale(scale: object) -> bool:
    return hasattr(scale, "dtype") and str(scale.dtype).endswith("float8_e8m0fnu")


def check_block_scale(name: str, scale: Any, operand: Any) -> None:
    """For a front end that applies MX scales itself, so that C++ never sees them."""
    if not str(operand.dtype).endswith("float8_e4m3fn"):
        raise ValueError(
            f"fp8 has a {name} for input of dtype {operand.dtype}; expected float8_e4m3fn input"
        )
    shape = [*operand.shape[:-1], -(-operand.shape[-1] // BLOCK_COLUMNS)]
    if [*scale.shape] != shape:
        raise ValueError(f"{name} has shape {[*scale.shape]}; expected {shape}")
    if not is_block_scale(scale):
        raise ValueError(f"{name} has dtype {scale.dtype}; expected float8_e8m0fnu")


def not_floating(name: str, dtype: object) -> ValueError:
    return ValueError(f"{name} has dtype {dtype}; expected a floating-point dtype")


def from_numpy(value: Any) -> Any:
    """A NumPy scalar or array as Python's. Anything else stays. NumPy need not be installed."""
    is_numpys = "numpy" in [kind.__module__ for kind in type(value).__mro__]
    return value.tolist() if is_numpys else value


class Reader:
    """Reads the arguments of a framework whose tensors have the given types."""

    def __init__(self, *tensor_types: type) -> None:
        self.tensor_types = tensor_types

    def wrong_type(self, name: str, value: object, accepted: str) -> TypeError:
        if isinstance(value, self.tensor_types):
            return TypeError(f"{name} is a tensor; expected {accepted}")
        return TypeError(f"{name} is {value!r:.80} ({type(value).__name__}); expected {accepted}")

    def check_tensor(self, name: str, value: object, accepted: str = "a tensor") -> None:
        if not isinstance(value, self.tensor_types):
            raise self.wrong_type(name, value, accepted)

    def check_operands(self, q: object, k: object, v: object) -> None:
        for name, tensor in (("q", q), ("k", k)):
            if not isinstance(tensor, self.tensor_types):  # A call would cost host time.
                raise self.wrong_type(name, tensor, "a tensor")
        if not (isinstance(v, self.tensor_types) or v is None):
            raise self.wrong_type("v", v, "a tensor, or None for values inside the keys")

    def check_per_head(self, name: str, values: object) -> None:
        if not isinstance(values, self.tensor_types):
            raise self.wrong_type(name, values, "a tensor with one value per query head")

    def documents(
        self, cu_seqlens: object, seqlens: object, segment_ids: object, widen: Callable[[Any], Any]
    ) -> tuple[Any, Any, Any, Any, Any, Any]:
        """The tensors of `DOCUMENT_ARRAYS`, with None for those not given. `widen` gives boolean
        and other integer ids a dtype that C++ reads."""
        offsets = lengths = ids = None, None
        if cu_seqlens is not None:
            offsets = self.sides("cu_seqlens", cu_seqlens)
        if seqlens is not None:
            lengths = self.sides("seqlens", seqlens)
        if segment_ids is not None:
            queries, keys = self.sides("segment_ids", segment_ids)
            paired = isinstance(segment_ids, (tuple, list))
            wide = None if queries is None else widen(queries)
            ids = wide, None if keys is None else widen(keys) if paired else wide
        return offsets + lengths + ids

    def mask(self, mask: object) -> tuple[Any, Any, Any]:
        """The tensors of `MASK_ARRAYS`, with None for those not given."""
        if not isinstance(mask, Spans):
            self.check_tensor("mask", mask, "Spans, a boolean tensor or None")
            return mask, None, None
        for name, spans in (("mask.query", mask.query), ("mask.key", mask.key)):
            if spans is not None:
                self.check_tensor(name, spans, "a tensor or None")
        return None, mask.query, mask.key

    def selection(self, select: object, options: Options) -> tuple[Any, Options]:
        """Its indices, and the options with its block sizes."""
        if not isinstance(select, Selection):
            raise self.wrong_type("select", select, "a Selection or None")
        self.check_tensor("select.indices", select.indices)
        return select.indices, options._replace(
            key_block=self.integer("select.key_block", select.key_block),
            query_block=self.integer("select.query_block", select.query_block),
        )

    def fp8_scales(self, fp8: object, with_v: bool) -> tuple[Any, ...]:
        """The tensors or numbers of `FP8_SCALES`, one for each operand, or nothing."""
        if not isinstance(fp8, (tuple, list)):
            return ()
        if len(fp8) != 2 + with_v:
            accepted = _FP8_FORMS if with_v else "(q_scale, k_scale), since v is None"
            raise self.wrong_type("fp8", fp8, accepted)
        return tuple(self._fp8_scale(name, x) for name, x in zip(FP8_SCALES, fp8, strict=False))

    def _fp8_scale(self, name: str, scale: object) -> object:
        if isinstance(scale, self.tensor_types):
            return scale
        number = self.number(name, scale)
        if not 0 <= number <= _FLOAT32_MAX:
            raise ValueError(f"{name} is {scale}; expected a number, 0 or more, finite in float32")
        return number

    def options(
        self,
        *,
        causal: object,
        window: object,
        chunk: object,
        keep_first: object,
        align: object,
        fp8: object,
        scale: object,
        softcap: object,
        dropout: object,
        seed: object,
        batch_offset: object,
        head_offset: object,
        backend: object,
        deterministic: object,
        raw_max_logit: object,
        value_dim: object,
        invariant: object,
        precise: object,
    ) -> Options:
        """Written out in the fields' order, since a loop or keywords would cost host time."""
        if not isinstance(align, str):
            raise self.wrong_type("align", align, '"end" or "start"')
        if not (backend is None or isinstance(backend, str)):
            raise self.wrong_type("backend", backend, 'None, "cpu", "hopper" or "portable"')
        left, right = (-1, -1) if window is None else self.window("window", window)
        return Options(
            self.flag("causal", causal),
            left,
            right,
            None if chunk is None else self.integer("chunk", chunk),
            self.integer("keep_first", keep_first),
            align,
            fp8 is not False
            and (isinstance(fp8, (tuple, list)) or self.flag("fp8", fp8, _FP8_FORMS)),
            None if scale is None else self.number("scale", scale),
            None if softcap is None else self.number("softcap", softcap),
            # With dynamic shapes, a traced float makes torch.compile start over. So the default is
            # an integer, and zero becomes a constant.
            self.number("dropout", dropout) or 0.0,
            0 if seed is None else self.seed(seed),
            self.integer("batch_offset", batch_offset),
            self.integer("head_offset", head_offset),
            backend,
            self.flag("deterministic", deterministic),
            self.flag("raw_max_logit", raw_max_logit),
            None if value_dim is None else self.integer("value_dim", value_dim),
            self.flag("invariant", invariant) or ALWAYS_INVARIANT,
            self.flag("precise", precise) or ALWAYS_PRECISE,
        )

    def _scalar(self, name: str, value: object, kinds: tuple[type, ...], accepted: str) -> Any:
        """A value of one of the kinds, which may come from NumPy. A bool is not a number here."""
        plain = value if isinstance(value, kinds) else from_numpy(value)
        if not isinstance(plain, kinds) or isinstance(plain, bool) != (bool in kinds):
            raise self.wrong_type(name, value, accepted)
        return plain

    def flag(self, name: str, value: object, accepted: str = "True or False") -> bool:
        if isinstance(value, bool):  # Quick, for the usual call.
            return value
        return bool(self._scalar(name, value, (bool,), accepted))

    def integer(self, name: str, value: object) -> int:
        if type(value) is int and -INT64_MAX <= value <= INT64_MAX:
            return value
        whole = int(self._scalar(name, value, (int, numbers.Integral), "an integer"))
        return max(-INT64_MAX, min(whole, INT64_MAX))

    def seed(self, value: object) -> int:
        """Its lowest 64 bits, as an int64. A branch here would make `torch.compile` guard on it."""
        whole = int(self._scalar("seed", value, (int, numbers.Integral), "an integer or None"))
        return (whole + 2**63) % 2**64 - 2**63

    def number(self, name: str, value: Any) -> float:
        if type(value) is not float and type(value) is not int:
            value = self._scalar(name, value, (float, int, numbers.Real), "a number")
        try:
            return float(value)
        except OverflowError:  # The checks of its range then name the argument.
            return -math.inf if value < 0 else math.inf

    def window(self, name: str, value: object) -> tuple[int, int]:
        if value is None:
            return -1, -1
        if type(value) is not tuple and type(value) is not list:
            value = from_numpy(value)
        if not isinstance(value, (tuple, list)) or len(value) != 2:
            accepted = "(left, right), such as (127, 0) for 128 causal keys"
            raise self.wrong_type(name, value, accepted)
        left, right = value
        return (
            -1 if left is None else self.integer(name + "[0]", left),
            -1 if right is None else self.integer(name + "[1]", right),
        )

    def sides(self, name: str, value: object) -> tuple[Any, Any]:
        if isinstance(value, self.tensor_types):
            return value, value
        if isinstance(value, (tuple, list)) and len(value) == 2:
            queries, keys = value
            if all(side is None or isinstance(side, self.tensor_types) for side in value):
                return queries, keys
        raise self.wrong_type(name, value, "a tensor, or a (queries, keys) tuple of tensors")
