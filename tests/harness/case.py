"""Attention problems, described apart from any framework, and their inputs."""

import dataclasses
import itertools
import math
import zlib
from functools import partial

import pytest
import torch

from foveal.torch import Selection
from harness.bias import Bias, make_bias
from harness.fp8 import encode, encode_blocks
from harness.selection import Select, make_selection
from harness.user_mask import Mask, make_mask

INDEX_ARRAYS = ("cu_seqlens", "seqlens", "segment_ids")


@dataclasses.dataclass(frozen=True)
class Side:
    """Where the documents lie among the queries, or among the keys."""

    shape: tuple  # (batch, rows), or (rows,) when packed.
    cu_seqlens: list | None = None
    seqlens: list | None = None
    segment_ids: list | None = None

    def documents(self):
        """{what pairs a document with the other side's: (first row, length)}, batch flattened."""
        rows = self.shape[-1]
        if self.segment_ids is not None:
            found, start = {}, 0
            batches = self.segment_ids if len(self.shape) == 2 else [self.segment_ids]
            for batch, ids in enumerate(batches):
                for id_, run in itertools.groupby(ids):
                    length = len(list(run))
                    if id_ != 0:
                        found[batch, id_] = start, length
                    start += length
            return found
        offsets = self.cu_seqlens or [b * rows for b in range(math.prod(self.shape[:-1]) + 1)]
        lengths = self.seqlens or [end - start for start, end in itertools.pairwise(offsets)]
        return dict(enumerate(zip(offsets, lengths, strict=False)))

    def padding(self):
        mask = bytearray(b"\1" * (math.prod(self.shape) + 1))
        for start, length in self.documents().values():
            mask[start : start + length] = bytes(length)
        return torch.frombuffer(mask, dtype=torch.bool)[:-1].view(self.shape)


def dense(*shape):
    return Side(shape)


def padded(rows, lengths):
    return Side((len(lengths), rows), seqlens=list(lengths))


def packed(lengths, *, gap=0, before=0, after=0):
    """`gap` rows of padding follow each document; `before` and `after` lie outside the offsets."""
    offsets = list(itertools.accumulate((n + gap for n in lengths), initial=before))
    return Side((offsets[-1] + after,), offsets, list(lengths) if gap else None)


def segments(*rows):
    """Each row is a list of (id, length) runs. One row is a pack; shorter rows end in padding."""
    ids = [[id_ for id_, length in row for _ in range(length)] for row in rows]
    width = max(map(len, ids))
    if len(ids) == 1:
        return Side((width,), segment_ids=ids[0])
    return Side((len(ids), width), segment_ids=[row + [0] * (width - len(row)) for row in ids])


@dataclasses.dataclass(frozen=True)
class Case:
    name: str
    queries: Side
    keys: Side | None = None  # None: the same documents as the queries.
    _: dataclasses.KW_ONLY
    heads: tuple = (4, 2)  # Query heads, key heads.
    dims: tuple = (64, 64)  # D, Dv.
    values_in_keys: bool = False  # v=None
    dtype: torch.dtype = torch.bfloat16
    causal: bool = False
    window: tuple | None = None
    chunk: int | None = None
    keep_first: int = 0
    align: str = "end"
    mask: Mask | None = None
    select: Select | None = None
    scale: float | None = None
    softcap: float | None = None
    bias: Bias | None = None
    alibi: float | None = None  # The first head's slope. The others' fall to a sixteenth of it.
    sink: float | None = None  # The mean of the heads' sinks. Only one near the lse shows.
    dropout: float = 0.0
    seed: int | None = 1234
    batch_offset: int = 0
    head_offset: int = 0
    deterministic: bool = False
    raw_max_logit: bool = False
    invariant: bool = False
    precise: bool = False
    fp8: bool | str = False  # "tensor", "head" or "block": e4m3 input, with such scales.
    dlse: bool = False  # Whether a gradient flows through lse.
    gain: float = 1.0  # The standard deviation of q, k and v.
    shift: float = 0.0  # Added to q and taken from k.
    offset: float = 0.0  # Added to k and v.
    layout: str = "contiguous"
    index_dtype: torch.dtype = torch.int32

    def but(self, **changes):
        return dataclasses.replace(self, **changes)

    @property
    def key_side(self):
        return self.keys or self.queries

    @property
    def options(self):
        names = ("causal", "window", "chunk", "keep_first", "align", "scale", "deterministic")
        names += ("fp8",) if self.fp8 is True else ()
        names += tuple(
            name for name in ("raw_max_logit", "invariant", "precise") if getattr(self, name)
        )
        names += ("softcap",) if self.softcap else ()
        names += ("dropout", "seed", "batch_offset", "head_offset") if self.dropout else ()
        options = {name: getattr(self, name) for name in names}
        narrower = self.values_in_keys and self.dims[1] < self.dims[0]
        return options | ({"value_dim": self.dims[1]} if narrower else {})

    @property
    def with_dbias(self):
        return self.bias is not None and self.bias.gradient

    def __str__(self):
        changed = [
            f"{field.name}={getattr(self, field.name)}"
            for field in dataclasses.fields(self)[3:]
            if getattr(self, field.name) != field.default or field.name in ("heads", "dims")
        ]
        arrays = [name for name in INDEX_ARRAYS if getattr(self.queries, name) is not None]
        shapes = f"q{list(self.queries.shape)} k{list(self.key_side.shape)}"
        return " ".join([self.name, shapes, *arrays, *changed]).replace("torch.", "")


@dataclasses.dataclass
class Inputs:
    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor | None
    dout: torch.Tensor
    sink: torch.Tensor | None = None
    dlse: torch.Tensor | None = None
    documents: dict = dataclasses.field(default_factory=dict)  # The index arrays, by argument.
    alibi: torch.Tensor | None = None
    bias: torch.Tensor | None = None
    fp8: tuple | None = None  # The scales of e4m3 input.
    mask: tuple | torch.Tensor | None = None  # Spans, or booleans.
    select: Selection | None = None


def each(cases):
    """Runs a test once for each of them, as its argument `case`."""
    return pytest.mark.parametrize("case", cases, ids=lambda case: case.name)


def statistics_dtype(dtype):
    return torch.promote_types(dtype, torch.float32)


def make_inputs(case, device):
    """Normal values seeded by the case's name, with NaN in every padding row."""
    (heads, kv_heads), (dim, dim_v) = case.heads, case.dims
    statistics = statistics_dtype(case.dtype)
    # A small case gets the same values on every device. A large one is drawn where that is quick.
    source = device if math.prod(case.queries.shape) * heads * dim > 2**20 else "cpu"
    generator = torch.Generator(source).manual_seed(zlib.crc32(case.name.encode()))

    def normal(*shape):
        return torch.randn(shape, generator=generator, device=source, dtype=statistics)

    def per_row(padding, *tail, gain=1.0, shift=0.0, dtype=case.dtype):
        values = normal(*padding.shape, *tail) * gain + shift
        rows = padding.view(*padding.shape, *[1] * len(tail))
        return values.masked_fill(rows, math.nan).to(dtype).to(device, non_blocking=True)

    q_padding, k_padding = (side.padding().to(source) for side in (case.queries, case.key_side))
    inputs = Inputs(
        q=per_row(q_padding, heads, dim, gain=case.gain, shift=case.shift),
        k=per_row(k_padding, kv_heads, dim, gain=case.gain, shift=case.offset - case.shift),
        v=per_row(k_padding, kv_heads, dim_v, gain=case.gain, shift=case.offset),
        dout=per_row(q_padding, heads, dim_v),
        documents=index_arrays(case, device),
    )
    if case.sink is not None:
        # Exact in q's dtype, or the baseline would be charged for rounding its input.
        inputs.sink = (normal(heads) + case.sink).to(case.dtype).to(statistics).to(device)
    if case.alibi is not None:
        inputs.alibi = (case.alibi * torch.logspace(0, -4, heads, 2, dtype=statistics)).to(device)
    if case.dlse:
        inputs.dlse = per_row(q_padding, heads, dtype=statistics)
    if case.mask is not None:
        inputs.mask = make_mask(case, device)
    if case.select is not None:
        inputs.select = make_selection(case, device)
    if case.bias is not None:
        inputs.bias = make_bias(case, inputs, generator, device)
    if isinstance(case.fp8, str):
        form = (
            encode_blocks if case.fp8 == "block" else partial(encode, per_head=case.fp8 == "head")
        )
        encoded = [form(x) for x in (inputs.q, inputs.k, inputs.v)]
        (inputs.q, inputs.k, inputs.v), inputs.fp8 = zip(*encoded, strict=True)
    if case.values_in_keys:
        inputs.v, inputs.fp8 = None, inputs.fp8 and inputs.fp8[:2]
    return inputs


def index_arrays(case, device):
    def array(side, name):
        values = getattr(side, name)
        return None if values is None else torch.tensor(values, dtype=case.index_dtype).to(device)

    arrays = {}
    for name in INDEX_ARRAYS:
        queries, keys = array(case.queries, name), case.keys and array(case.keys, name)
        if queries is not None or keys is not None:
            arrays[name] = queries if case.keys is None else (queries, keys)
    return arrays
