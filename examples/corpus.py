"""Reads text files as documents, and packs those into steps of a fixed number of tokens."""

import os
import random
import sysconfig
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from decoding import NotText, decode

LONGEST_DOCUMENT = 1024
NOT_THE_LIBRARY = {"site-packages", "dist-packages", "test", "tests", "idle_test"}


class CorpusError(ValueError):
    pass


class Batch(NamedTuple):
    tokens: Tensor  # [T]
    labels: Tensor  # [T], the next byte of the same document
    positions: Tensor  # [T], from 0 in each document
    cu_seqlens: Tensor  # [documents + 1]


def read_documents(
    path: Path | None, encoding: str | None = None, report: Callable[[str], None] = print
) -> list[bytes]:
    """UTF-8 documents from a file, a folder, or by default Python's standard library."""
    source = path or Path(sysconfig.get_path("stdlib"))
    if not source.exists():
        raise CorpusError(f"{source} does not exist. --data takes a text file or a folder of them")
    files = list(_find_files(source, library=path is None)) if source.is_dir() else [source]

    documents: list[bytes] = []
    skipped: list[str] = []
    guesses: dict[str, list[Path]] = {}
    for file in files:
        try:
            decoded = decode(file.read_bytes(), encoding)
        except (NotText, OSError) as error:
            reason = error.strerror if isinstance(error, OSError) else error
            if file == source:
                raise CorpusError(f"cannot read {file}: {reason}") from None
            skipped.append(f"{file}: {reason}")
            continue
        if decoded.guessed:
            guesses.setdefault(decoded.encoding, []).append(file)
        documents.extend(split_text(decoded.text.encode()))

    for name, read in guesses.items():
        report(f"Guessed {name} for {len(read)} file(s), such as {read[0]}; --encoding overrides.")
    if skipped:
        report(f"Skipped {len(skipped)} file(s), such as {skipped[0]}.")
    if not documents:
        raise CorpusError(f"{source} is empty: it holds no text to train on")
    size = sum(map(len, documents))
    report(f"Read {len(documents):,} documents, {size:,} bytes, from {source}.")
    return documents


def _find_files(root: Path, library: bool) -> Iterator[Path]:
    left_out = NOT_THE_LIBRARY if library else set()
    for folder, subfolders, names in os.walk(root):
        subfolders[:] = sorted(s for s in subfolders if not s.startswith(".") and s not in left_out)
        for name in sorted(names):
            file = Path(folder, name)
            if (
                not name.startswith(".")
                and (name.endswith(".py") or not library)
                and file.is_file()
            ):
                yield file


def split_text(text: bytes) -> Iterator[bytes]:
    """Cuts a long text at paragraphs, or else lines or words, so that a step mixes many files."""
    start = 0
    while start < len(text):
        end = start + LONGEST_DOCUMENT
        if end < len(text):
            for separator in (b"\n\n", b"\n", b" "):
                if (found := text.rfind(separator, start + 1, end)) >= 0:
                    end = found + len(separator)
                    break
        document = text[start:end]
        if len(document) > 1 and not document.isspace():
            yield document
        start = end


def pack(documents: list[bytes], tokens: int, seed: int) -> Iterator[Batch]:
    """Endless shuffled batches. What does not fit a batch opens the next, as a new document."""
    shuffler = random.Random(seed)
    pieces: list[bytes] = []
    room = tokens
    while True:
        for document in shuffler.sample(documents, len(documents)):
            # The last byte of a piece is only a label, so n bytes make n - 1 tokens.
            while len(document) > 1:
                taken = min(room, len(document) - 1)
                pieces.append(document[: taken + 1])
                document = document[taken:]
                room -= taken
                if room == 0:
                    yield _batch(pieces)
                    pieces, room = [], tokens


def _batch(pieces: list[bytes]) -> Batch:
    lengths = [len(piece) - 1 for piece in pieces]
    arrays = (
        np.frombuffer(b"".join(piece[:-1] for piece in pieces), np.uint8),
        np.frombuffer(b"".join(piece[1:] for piece in pieces), np.uint8),
        np.concatenate([np.arange(length) for length in lengths]),
        np.cumsum([0, *lengths]),
    )
    return Batch(*(torch.from_numpy(array.astype(np.int64)) for array in arrays))
