import enum
from typing import Any, Protocol, TypeAlias

class DType(enum.Enum):
    float16 = 0
    bfloat16 = 1
    float32 = 2
    float64 = 3
    int32 = 4
    int64 = 5
    float8_e4m3fn = 6

class _Framework(Protocol):
    """A tensor that is read through DLPack's C exchange API. BufferError says that it cannot be."""

    def __dlpack_device__(self) -> Any: ...

# Address, dtype, device, shape, and strides in elements. Devices are numbered -1 for the CPU,
# from 0 for CUDA and from FIRST_ROCM_DEVICE for ROCm.
_Described: TypeAlias = tuple[int, DType, int, tuple[int, ...], tuple[int, ...]]
_Tensor: TypeAlias = _Framework | _Described
# Workspace address, workspace bytes, GPU stream, CPU threads.
_Resources: TypeAlias = tuple[int, int, int, int]
# The fields of StageRows, in src/api/stage.h.
_Stage: TypeAlias = tuple[
    _Tensor, _Tensor, int, int, _Tensor | None, _Tensor | None, _Tensor | None
]

FIRST_ROCM_DEVICE: int

def addressable(tensor: _Tensor, /) -> bool: ...
def add_compiler_folder(folder: str, /) -> None: ...
def compiler_version(target: str = ...) -> str: ...
def cache_folder() -> str: ...
def compilations() -> int: ...
def variants(target: str = ...) -> list[str]: ...
def rocm_cards() -> list[tuple[str, str]]: ...
def program(variant: str, target: str = ...) -> tuple[str, list[str]]: ...
def warm(variant: str, target: str = ...) -> None: ...
def compiler_report(variant: str, target: str = ...) -> str: ...
def xla_handlers(platform: str, /) -> dict[str, object]: ...

class Problem:
    """A validated call. It holds addresses only: the caller keeps the tensors alive."""

    def __init__(
        self,
        q: _Tensor,
        k: _Tensor,
        v: _Tensor,
        sink: _Tensor | None,
        bias: _Tensor | None,
        cu_seqlens_q: _Tensor | None,
        cu_seqlens_k: _Tensor | None,
        seqlens_q: _Tensor | None,
        seqlens_k: _Tensor | None,
        segment_ids_q: _Tensor | None,
        segment_ids_k: _Tensor | None,
        alibi: _Tensor | None,
        device_seed: _Tensor | None,
        q_scale: _Tensor | None,
        k_scale: _Tensor | None,
        v_scale: _Tensor | None,
        causal: bool,
        window_left: int,
        window_right: int,
        chunk: int | None,
        keep_first: int,
        align: str,
        fp8: bool,
        scale: float | None,
        softcap: float | None,
        dropout: float,
        seed: int,
        batch_offset: int,
        head_offset: int,
        backend: str | None,
        deterministic: bool,
        stage: _Stage | None = None,
    ) -> None: ...
    def addressable(self) -> bool: ...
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
        dv: _Tensor,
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
    def halves(self, step: int, /) -> tuple[Runs, Runs]: ...
    def table(self) -> bytearray:
        """Each run's local row, global row and rows."""

    def pieces(self) -> bytearray:
        """Each piece's local and global row."""

class Batch:
    def __init__(self, lengths: list[list[int]], seqlens: list[list[int]] | None) -> None: ...
    @property
    def total(self) -> int: ...
    def place(self, layout: str, ranks: int, multiple_of: int, /) -> Placement: ...

class Placement:
    @property
    def ranks(self) -> int: ...
    @property
    def rows(self) -> int: ...
    @property
    def step(self) -> int: ...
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
