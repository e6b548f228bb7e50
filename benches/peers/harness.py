"""Times the entries of one row, and holds each against the right result."""

from collections.abc import Callable, Mapping
from importlib import import_module
from time import perf_counter
from typing import Any, TypeVar

import torch
from torch import Tensor

Call = Callable[[], Any]
Shape = TypeVar("Shape")
BF16, F32 = torch.bfloat16, torch.float32
TOLERANCES = {BF16: 1e-2, F32: 2e-5}


def peer(path: str) -> Callable[..., Any]:
    """A function of another library, which is imported only when it is called."""
    module, _, name = path.rpartition(".")
    return lambda *arguments, **options: getattr(import_module(module), name)(*arguments, **options)


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """The function under torch.compile, for one shape."""
    torch.compiler.reset()
    return torch.compile(function, dynamic=False)


def distance(got: Any, wanted: Any) -> float:
    """The largest relative error among the wanted tensors, which are the first that a call returns."""
    got, wanted = ([x] if isinstance(x, Tensor) else x for x in (got, wanted))
    return float(
        torch.stack([(got[i].float() - x.float()).norm() / x.float().norm() for i, x in enumerate(wanted)]).max()
    )


class Harness:
    def __init__(self, only: tuple[str, ...], dry_run: bool, rows: tuple[str, ...] = ()) -> None:
        self.rows = rows
        self.only, self.dry_run, self.failed = only, dry_run, False
        # Bytes and bf16 operations in a microsecond.
        self.copy_rate = self.matrix_rate = float("inf")
        if not dry_run:
            source, matrix = torch.randn(1 << 28), torch.randn(8192, 8192, dtype=BF16)
            self.copy_rate = 2 * source.nbytes / self.micros(source.clone)
            self.matrix_rate = 2 * 8192**3 / self.micros(lambda: matrix @ matrix.T)
            rates = f"{self.copy_rate / 1e6:.2f} TB/s, {self.matrix_rate / 1e6:.0f} TFLOP/s"
            print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}: {rates}")

    def sizes(self, real: list[Shape], tiny: Shape) -> list[Shape]:
        return [tiny] if self.dry_run else real

    def micros(self, call: Call, graph: bool = False) -> float:
        """Replaying a `graph` hides Python's time, but leaves L2 warm."""
        if self.dry_run:
            start = perf_counter()
            call()
            return 1e6 * (perf_counter() - start)
        timer = peer("triton.testing.do_bench_cudagraph" if graph else "triton.testing.do_bench")
        return 1e3 * float(timer(call, return_mode="median"))

    def peak_mebibytes(self, call: Call) -> float:
        """The most GPU memory that a call holds, beyond what was there before."""
        if self.dry_run:
            return float("nan")
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        call()
        return (torch.cuda.max_memory_allocated() - before) / 2**20

    def row_with_peaks(self, name: str, wanted: Any, tolerance: float, calls: Mapping[str, Call]) -> None:
        """A row of times, and a line with each entry's peak memory."""
        peaks = []

        def timer(call: Call) -> float:
            peaks.append(f"{self.peak_mebibytes(call):.0f}")
            return self.micros(call)

        self.row(name, None, wanted, tolerance, calls, timer=timer)
        print(f"{name}, peak MiB beyond weights and inputs, in the same order: {' | '.join(peaks)}")

    def row(
        self,
        name: str,
        work: tuple[float, float] | None,
        wanted: Any,
        tolerance: float,
        calls: Mapping[str, Call],
        graph: bool = False,
        timer: Callable[[Call], float] | None = None,
    ) -> None:
        """`work` is the bytes that must move, and the operations of the matrix products. `timer` replaces `micros`."""
        cells = [f"floor {max(work[0] / self.copy_rate, work[1] / self.matrix_rate):.1f}"] if work else []
        for label, call in calls.items():
            if not label.startswith(self.only):
                continue
            is_ours = label.startswith("ferrokern")
            try:
                error, time = distance(call(), wanted), timer(call) if timer else self.micros(call, graph)
            except Exception as failure:
                self.failed |= is_ours
                cells.append(f"{label} FAILED {type(failure).__name__}: {str(failure)[:100]!r}")
                continue
            is_wrong = is_ours and not error <= tolerance
            self.failed |= is_wrong
            cells.append(f"{label} {time:.1f} (error {error:.0e}{' WRONG' if is_wrong else ''})")
        print(f"{name}: {' | '.join(cells)}", flush=True)
