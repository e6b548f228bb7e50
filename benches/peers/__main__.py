"""Checks and times ferrokern beside its peers on one GPU: `python -m benches.peers [SUITE ...]`.

Times are medians in microseconds. An error is the relative L2 distance from a plain f32 computation, and a result of
ours that is past its tolerance is marked WRONG. A peer that is not installed is reported, and the rest go on.
"""

import argparse
import sys

import torch

from . import attention, hybrids, latency, linear, llama, mla, models, sizes, small, training, triangle
from .harness import Harness

SUITES = {
    module.__name__.rpartition(".")[2]: module
    for module in (linear, training, triangle, attention, mla, hybrids, sizes, small, models, llama, latency)
}

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"any of {', '.join(SUITES)}; the default is all")
parser.add_argument("--only", nargs="+", default=[""], metavar="LABEL", help="time only the entries that start so")
parser.add_argument("--rows", nargs="+", default=[], metavar="ROW", help="llama's rows, as in decode-eager-B1-S1024")
parser.add_argument("--dry-run", action="store_true", help="try the suites on the CPU, at tiny sizes")
options = parser.parse_args()
if unknown := set(options.suites) - set(SUITES):
    parser.error(f"there is no suite {' or '.join(sorted(unknown))}")
if not (options.dry_run or torch.cuda.is_available()):
    parser.error("there is no GPU: try --dry-run")

torch.set_default_device("cpu" if options.dry_run else "cuda")
torch.set_grad_enabled(False)
torch.manual_seed(0)
harness = Harness(tuple(options.only), options.dry_run, tuple(options.rows))
for suite in options.suites or SUITES:
    SUITES[suite].run(harness)
sys.exit(harness.failed)
