"""One rank of a gloo job whose ranks meet in an all-reduce after each step."""

import argparse
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=100)
parser.add_argument("--step-ms", type=float, default=20)
parser.add_argument("--slow-rank", type=int, help="takes --delay-ms longer for each step")
parser.add_argument("--delay-ms", type=float, default=40)
parser.add_argument("--absent-rank", type=int, help="never arrives for the last step")
parser.add_argument("--count-from", type=Path, help="steps count only once this file exists")
options = parser.parse_args()


def wait_for_a_batch_that_never_comes() -> None:
    time.sleep(3600)


dist.init_process_group("gloo")
rank = dist.get_rank()
gradients = torch.zeros(4096)
if rank == 0:
    print("ready", file=sys.stderr, flush=True)
steps = 0
while steps < options.steps:
    time.sleep((options.step_ms + options.delay_ms * (rank == options.slow_rank)) / 1000)
    if rank == options.absent_rank and steps == options.steps - 1:
        wait_for_a_batch_that_never_comes()
    # The ranks agree on whether the step counts.
    gradients.fill_(options.count_from is None or options.count_from.exists())
    dist.all_reduce(gradients)
    steps += gradients[0].item() > 0
dist.destroy_process_group()
