import enum
from typing import Any, Protocol, TypeAlias

from foveal._arguments import Options, RingStepRows

class DType(enum.Enum):
    float16 = 0
    bfloat16 = 1
    float32 = 2
    float64 = 3
    int32 = 4
    int64 = 5
    float8_e4m3fn = 6
    bool = 7
    float8_e8m0fnu = 8

class _Framework(Protocol):
    """A tensor that is read through DLPack's C exchange API. BufferError says that it cannot be."""

    def __dlpack_device__(self) -> Any: ...

# Address, dtype, device, shape, and strides in elements. Devices are numbered -1 for the CPU,
# from 0 for CUDA and from FIRST_ROCM_DEVICE for ROCm.
_Described: TypeAlias = tuple[int, DType, int, tuple[int, ...], tuple[int, ...]]
_Tensor: TypeAlias = _Framework | _Described
# Workspace address, workspace bytes, GPU stream, CPU threads.
_Resources: TypeAlias = tuple[int, int, int, int]

EXCESS_COLUMNS: int
FIRST_ROCM_DEVICE: int
# The tables of src/bindings/problem.h.
INPUT_NAMES: tuple[str, ...]
OPTION_NAMES: tuple[str, ...]

def addressable(tensor: _Tensor, /) -> bool: ...
def indexer_workspace_bytes(tensors: dict[str, Any], options: tuple[Any, ...], /) -> int: ...
def run_indexer(
    tensors: dict[str, Any], options: tuple[Any, ...], resources: _Resources, /
) -> None: ...
def add_compiler_folder(folder: str, /) -> None: ...
def compiler_version(target: str = ...) -> str: ...
def cache_folder() -> str: ...
def compilations() -> int: ...
def variants(target: str = ...) -> list[str]: ...
def back_ends(architecture: str, /) -> list[tuple[str, str]]: ...
def rocm_gpus() -> list[tuple[str, str]]: ...
def program(variant: str, target: str = ...) -> tuple[str, list[str]]: ...
def warm(variant: str, target: str = ...) -> None: ...
def compiler_report(variant: str, target: str = ...) -> str: ...
def xla_handlers(platform: str, /) -> dict[str, object]: ...

class Problem:
    """A validated call. It holds addresses only: the caller keeps the tensors alive."""

    def __init__(
        self, inputs: tuple[Any, ...], options: Options, ring_step: RingStepRows | None = None
    ) -> None:
        """`inputs` is a named tuple with a `_Tensor` or None for each of `INPUT_NAMES`."""

    def addressable(self) -> bool: ...
    def check_lists(self, threads: int, /) -> None: ...
    def forward_workspace_bytes(self) -> int: ...
    def backward_workspace_bytes(self) -> int: ...
    def forward(
        self, out: _Tensor, lse: _Tensor, max_logit: _Tensor | None, resources: _Resources
    ) -> None: ...
    def backward(
        self,
        out: _Tensor,
        lse: _Tensor,
        dout: _Tensor,
        dlse: _Tensor | None,
        dq: _Tensor,
        dk: _Tensor,
        dv: _Tensor | None,
        dsink: _Tensor | None,
        dbias: _Tensor | None,
        resources: _Resources,
    ) -> None: ...

class Runs:
    """src/parallel/runs.h. Tables are of int32."""

    @staticmethod
    def joined(lists: list[Runs], /) -> Runs: ...
    def __len__(self) -> int: ...
    @property
    def rows(self) -> int: ...
    def end_to_end(self, start: int, /) -> Runs: ...
    def in_global_order(self) -> Runs: ...
    def halves(self, stride: int, /) -> tuple[Runs, Runs]: ...
    def table(self) -> bytearray:
        """Each run's local row, global row and rows."""

    def pieces(self) -> bytearray:
        """Each piece's local and global row."""

class Batch:
    def __init__(self, lengths: list[list[int]], seqlens: list[list[int]] | None) -> None: ...
    @property
    def total(self) -> int: ...
    def with_spans(self, rows: int, query: bytes, key: bytes, /) -> Batch: ...
    def place(self, layout: str, ranks: int, multiple_of: int, /) -> Placement: ...

class Placement:
    @property
    def ranks(self) -> int: ...
    @property
    def rows(self) -> int: ...
    @property
    def stride(self) -> int: ...
    def held(self, rank: int, /) -> Runs: ...
    def pool(self, size: int, /) -> Placement: ...

class Traffic:
    """Unless the batch's documents are `known`, it plans for any."""

    def __init__(
        self,
        placement: Placement,
        batch: Batch,
        known: bool,
        causal: bool,
        window_left: int,
        window_right: int,
        chunk: int | None,
        keep_first: int,
    ) -> None: ...
    def needed(self, receiver: int, owner: int, /) -> Runs: ...
    def distances(self) -> list[int]: ...
