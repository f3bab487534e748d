"""Records the timings that the test of `compare` replays. Usage: step_times.py OBSERVER RUNS

Observes a short training job again and again, and prints a line for each run: its whole time and
then the time of each step, in microseconds. Run it as root, with a Python that has PyTorch.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

JOB = """
import torch
torch.set_num_threads(1)
net = torch.nn.Sequential(*(torch.nn.Linear(512, 512) for _ in range(4)))
optimizer, batch = torch.optim.SGD(net.parameters(), 1e-3), torch.randn(256, 512)
for _ in range(100):
    optimizer.zero_grad()
    net(batch).mean().backward()
    optimizer.step()
"""


def main() -> None:
    observer, runs = sys.argv[1], int(sys.argv[2])
    for _ in range(runs):
        with tempfile.TemporaryDirectory() as out:
            command = [observer, "run", "--out", out, "--", sys.executable, "-c", JOB]
            subprocess.run(command, check=True, capture_output=True)
            segments = sorted(Path(out).glob("observe/*/*.zst"))
            journal = subprocess.check_output(["zstdcat", *segments])
        records = [json.loads(line) for line in journal.splitlines()]
        times = {record["type"]: record.get("timestamp_ns", 0) for record in records}
        steps = [us for record in records for us in record.get("step_us", ())]
        print((times["exit"] - times["process"]) // 1000, *steps, flush=True)


if __name__ == "__main__":
    main()
