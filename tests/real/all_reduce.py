"""One rank of a gloo job. Prints who PyTorch says that it is, and the sum of all ranks."""

import json
import os

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
total = torch.tensor([dist.get_rank() + 1])
dist.all_reduce(total)
answer = {
    "pid": os.getpid(),
    "rank": dist.get_rank(),
    "run_id": os.environ["TORCHELASTIC_RUN_ID"],
    "total": total.item(),
}
# In one write, since the ranks share the pipe.
os.write(1, f"{json.dumps(answer)}\n".encode())
dist.destroy_process_group()
