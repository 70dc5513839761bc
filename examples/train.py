"""Trains a small gpt-oss-style model on packed documents, with Foveal's attention and MuonClip."""

import argparse
import contextlib
import io
import json
import math
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from tqdm import tqdm

import indexer
import ranks
from corpus import Batch, CorpusError, pack, read_documents
from devices import why_not_gpu
from foveal.torch import ContextParallel, QKClip
from model import HEAD_DIM, Model
from optimizer import Optimizer
from outputs import check_writable, same_file
from plot import Record, draw, final_loss, last_tenth, plot_path

SIZES = {
    "cpu": {"steps": 400, "tokens": 2048, "width": 128},
    "cuda": {"steps": 1000, "tokens": 16384, "width": 256},
}


def loss_of(
    model: Model, batch: Batch, args: argparse.Namespace, mesh: DeviceMesh | None
) -> Tensor:
    """The mean over the batch's tokens; on several ranks, this one's share of it."""
    tokens, labels = batch.tokens.to(args.device), batch.labels.to(args.device)
    documents: dict[str, object]
    if mesh is None or args.cp == 1:
        positions, offsets = batch.positions.to(args.device), batch.cu_seqlens.to(args.device)
        documents = {"positions": positions, "cu_seqlens": offsets}
    else:
        cp = ContextParallel(
            batch.cu_seqlens.diff(),
            group=mesh.get_group("cp"),
            multiple_of=args.tp,
        )
        tokens, labels, documents = cp.shard(tokens), cp.shard(labels, fill=-100), {"cp": cp}
    if mesh is not None:
        tokens, labels = (x.chunk(args.tp)[mesh.get_local_rank("tp")] for x in (tokens, labels))
    with torch.autocast(args.device, torch.bfloat16, enabled=args.device == "cuda"):
        scores = model(tokens, fp8=args.fp8, **documents)
    return F.cross_entropy(scores.float(), labels, reduction="sum") / len(batch.labels)


def train(
    args: argparse.Namespace, documents: list[bytes], mesh: DeviceMesh | None
) -> Iterator[Record]:
    torch.manual_seed(args.seed)
    tp = mesh["tp"] if mesh is not None and args.tp > 1 else None
    model = Model(args.width, args.layers, group=tp, overlap=args.overlap)
    indexed = indexer.add_indexers(model, args.width) if args.sparse else []
    model.to(args.device)
    optimizer = Optimizer(model, args.lr, args.weight_decay, args.steps)
    threshold = math.inf if args.no_clip else args.threshold
    clip = QKClip(threshold, group=None if mesh is None else mesh.get_group("cp"))
    model.add_to(clip)

    batches = pack(documents, args.tokens, args.seed)
    for step in range(1, args.steps + 1):
        for layer in indexed:
            layer.warming_up = step <= indexer.WARM_UP * args.steps
        loss = loss_of(model, next(batches), args, mesh)
        sum((layer.indexer_loss / args.tokens for layer in indexed), loss).backward()
        if mesh is not None:
            ranks.add_up(loss, model, mesh)
        optimizer.step()
        max_logit = torch.cat(list(clip.step().values())).max()
        if tp is not None:  # Each rank has seen only its own heads.
            dist.all_reduce(max_logit, dist.ReduceOp.MAX, group=tp.get_group())
        yield Record(
            step=step,
            loss=loss.item(),
            max_logit=max_logit.item(),
            threshold=None if args.no_clip else args.threshold,
        )


def follow(steps: Iterator[Record], args: argparse.Namespace) -> list[Record]:
    """Runs the steps with a progress bar and a log, until they end, diverge or are interrupted."""
    run: list[Record] = []
    speed, start = "", 0.0
    with contextlib.ExitStack() as stack:
        log = stack.enter_context(args.log.open("w", buffering=1)) if args.log else None
        layout = "{n_fmt}/{total_fmt} |{bar}| {elapsed}<{remaining}{postfix}"
        bar = tqdm(total=args.steps, mininterval=1, bar_format=layout, disable=not ranks.is_first())
        stack.enter_context(bar)
        stack.enter_context(contextlib.suppress(KeyboardInterrupt))
        for record in steps:
            if not math.isfinite(record["loss"] + record["max_logit"]):
                bar.write(f"Training diverged at step {record['step']}. Try a lower --lr.")
                break
            if run:
                speed = f", {len(run) * args.tokens / (time.perf_counter() - start):,.0f} tokens/s"
            else:
                start = time.perf_counter()  # after the first step, which may compile kernels
            run.append(record)
            if log:
                print(json.dumps(record), file=log)
            status = f"loss {record['loss']:.3f}, max logit {record['max_logit']:.1f}{speed}"
            bar.set_postfix_str(status, refresh=False)
            bar.update()
    if run:
        end, logits = last_tenth(run), [record["max_logit"] for record in run]
        print(
            f"Mean of the last {len(end)} steps: loss {final_loss(run):.4f}, max logit "
            f"{statistics.fmean(logits[-len(end) :]):.1f} (largest of the run {max(logits):.1f})"
            f"{speed}."
        )
    return run


def choose_device(wanted: str | None) -> str:
    reason = "--device cpu was given" if wanted == "cpu" else why_not_gpu()
    if reason is None:
        print(f"Training on {torch.cuda.get_device_name()} in bf16.")
        return "cuda"
    if wanted == "cuda":
        raise SystemExit(f"error: --device cuda was given, but {reason}")
    print(f"Training on the CPU in fp32 with {torch.get_num_threads()} thread(s): {reason}.")
    return "cpu"


def number(kind: type, accepted: str, accepts: Callable[[float], bool]) -> Callable[[str], float]:
    def parse(text: str) -> float:
        with contextlib.suppress(ValueError):
            value: float = kind(text)
            if abs(value) < 2**63 and accepts(value):
                return value
        raise argparse.ArgumentTypeError(f"must be {accepted}, got {text}")

    return parse


def text_encoding(name: str) -> str:
    try:
        "text".encode(name)
    except LookupError:
        raise argparse.ArgumentTypeError(f"must be one such as cp1252, got {name}") from None
    return name


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    count = number(int, "a positive integer", lambda value: value > 0)
    seed = number(int, "an integer from 0", lambda value: value >= 0)
    width = number(int, f"a multiple of {HEAD_DIM}", lambda n: n > 0 and n % HEAD_DIM == 0)
    positive = number(float, "a positive number", lambda value: value > 0)
    not_negative = number(float, "0 or more", lambda value: value >= 0)

    def by_device(name: str) -> str:
        return f"({SIZES['cpu'][name]} on a CPU, {SIZES['cuda'][name]} on a GPU)"

    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--data", type=Path, metavar="PATH", help="text file or folder (Python's standard library)")
    add("--encoding", type=text_encoding, help="of files that are not Unicode (guessed)")
    add("--steps", type=count, help=f"optimizer steps {by_device('steps')}")
    add("--tokens", type=count, help=f"tokens per step {by_device('tokens')}")
    add("--width", type=width, help=f"model width {by_device('width')}")
    add("--layers", type=count, default=4, help="layers (%(default)s)")
    add("--lr", type=positive, default=0.02, help="peak learning rate (%(default)s)")
    add("--weight-decay", type=not_negative, default=0.1, help="Muon's (%(default)s)")
    add("--threshold", type=positive, default=30.0, help="QK-Clip's max logit (%(default)s)")
    add("--no-clip", action="store_true", help="measure the max logit, but never clip")
    add("--fp8", action="store_true", help="quantise attention's q, k and v to e4m3")
    add("--sparse", action="store_true", help="attend to the keys that an indexer learns to choose")
    add("--seed", type=seed, default=0, help="of the weights and the data order (%(default)s)")
    add("--deterministic", action="store_true", help="use only kernels that repeat bit for bit")
    add("--device", choices=list(SIZES), help="(cuda if there is a suitable GPU)")
    add("--cp", type=count, default=1, help="processes that share the tokens, under torchrun (1)")
    add("--tp", type=count, default=1, help="processes that share the layers, under torchrun (1)")
    add("--overlap", choices=["disabled", "mlp", "full"], default="full", help="for --tp (full)")
    add("--log", type=Path, metavar="FILE", help="write one line of JSON per step")
    add("--plot", type=plot_path, default="train.png", metavar="FILE", help="(%(default)s)")
    return parser.parse_args(argv)


def check_shares(args: argparse.Namespace) -> None:
    kv_heads = args.width // HEAD_DIM
    if args.sparse and (args.tp > 1 or args.layers < 2):
        raise SystemExit("error: --sparse needs --tp 1, and --layers 2 or more")
    if kv_heads % args.tp:
        raise SystemExit(f"error: --tp must divide the {kv_heads} key head(s), got {args.tp}")
    if args.cp == 1 and args.tokens % args.tp:  # Context parallelism would pad them.
        raise SystemExit(f"error: --tp must divide the {args.tokens} tokens, got {args.tp}")


def run_and_report(args: argparse.Namespace) -> None:
    args.device = choose_device(args.device)
    for name, default in SIZES[args.device].items():
        if getattr(args, name) is None:
            setattr(args, name, default)
    outputs = {flag: path for flag, path in (("--log", args.log), ("--plot", args.plot)) if path}
    if len(outputs) == 2 and same_file(args.log, args.plot):
        raise SystemExit(f"error: --plot would overwrite --log {args.log}. Rename one")
    try:
        documents = read_documents(args.data, args.encoding, outputs=outputs)
    except CorpusError as error:
        raise SystemExit(f"error: {error}") from None
    check_shares(args)
    for flag, path in outputs.items():
        check_writable(flag, path)

    if args.deterministic:  # Foveal follows this switch too.
        torch.use_deterministic_algorithms(True)
    with ranks.joined(args.cp, args.tp, args.device) as mesh:
        run = follow(train(args, documents, mesh), args)
    if run and args.plot:
        draw([run], args.plot)
        print(f"Saved {args.plot}.")
    if len(run) < args.steps:
        raise SystemExit(f"Stopped after {len(run)} of {args.steps} steps.")


def main(argv: Sequence[str] | None = None) -> None:
    args = parse_arguments(argv)
    flags = f"--cp {args.cp}" + (f" with --tp {args.tp}" if args.tp > 1 else "")
    ranks.check_count(flags, args.cp * args.tp)
    if ranks.is_first():
        run_and_report(args)
    else:
        args.log = args.plot = None
        with contextlib.redirect_stdout(io.StringIO()):
            run_and_report(args)


if __name__ == "__main__":
    main()
