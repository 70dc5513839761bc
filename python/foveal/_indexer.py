"""What both front ends need for `top_keys` and `selected_weights`."""

from typing import Any, NamedTuple

from foveal._mask_builders import Builders

TOP_KEYS, BACKWARD, SELECTED_WEIGHTS = range(3)  # C++'s IndexerPass.


class Step(NamedTuple):
    """The arguments that are not tensors, as src/bindings/indexer.h reads them."""

    step: int
    entries: int
    key_block: int = 1
    query_block: int = 1
    scale: float | None = None
    deterministic: bool = False


def check_sides(segment_ids: object) -> None:
    if isinstance(segment_ids, (tuple, list)):
        raise ValueError(
            "segment_ids is a pair; the indexer and its target expect one array for queries and "
            "keys, or pairs of cu_seqlens and seqlens"
        )


def check_dtype(dtype: Any) -> None:
    """`attention`'s error would ask for `fp8`."""
    if dtype.itemsize < 2:
        raise ValueError(f"q has dtype {dtype}; expected floats of 16 bits or more")


def check_cp(spans: object, **documents: object) -> None:
    if spans is not None:
        raise ValueError(
            "cp has a mask, which the indexer and its target do not apply; expected "
            "cp.with_mask(None)"
        )
    for name, given in documents.items():
        if given is not None:
            raise ValueError(f"{name} is given beside cp; expected only one of the two")


def key_ranges(
    ops: Builders[Any], zero: Any, sizes: tuple[int, int], documents: Any, causal: bool
) -> Any:
    """For each query, the rows from its document's first key to the end of those that it sees.

    `zero` is int32, with q's batch axis and one more of size 1. `sizes` counts the queries and the
    keys, and `documents` holds the arrays of `DOCUMENT_ARRAYS`.
    """
    *slots, ids, _ = documents
    slots = [None if x is None else ops._integers("documents", x) for x in slots]
    if not sizes[0] or (slots[0] is not None and slots[0].shape[0] < 2):
        nothing = 0 * ops._count(zero, sizes[0])
        return ops._range(nothing, nothing)
    if ids is not None:
        rows, first, end = ops._runs(ids)
        return ops._range(first, ops._where(ids != 0, rows + 1 if causal else end, first))

    offsets, real = slots[:2], slots[2:]
    if offsets[0] is None:  # A batch row is one document. Each operation here costs host time.
        rows = ops._count(zero, sizes[0])
        end, seen = (
            n if x is None else x.reshape(zero.shape) for n, x in zip(sizes, real, strict=True)
        )
        first, is_real = 0 * rows, rows < end
    else:
        rows, document = ops._owners(offsets[0][:-1], sizes[0])
        start, first = (ops._take(x, document) for x in offsets)
        length, seen = (
            ops._take(x[1:] - x[:-1] if lengths is None else lengths, document)
            for x, lengths in zip(offsets, real, strict=True)
        )
        end = start + length
        is_real = (rows >= start) & (rows < end)
    if causal:  # The document's last query and key line up.
        seen = (rows + (seen + 1 - end)).clip(min=0)
    return ops._range(first, ops._where(is_real, first + seen, first))
