"""A loader's worker is forked while another thread holds a lock, so it waits for it for ever."""

import sys
import threading
import time

import torch

decoder = threading.Lock()


class Pictures(torch.utils.data.Dataset):
    def __len__(self):
        return 400

    def __getitem__(self, _):
        with decoder:  # HERE
            return torch.randn(64)


def warm_up():
    with decoder:
        time.sleep(1)


net = torch.nn.Linear(64, 4)
for batch in torch.utils.data.DataLoader(Pictures(), 8, num_workers=1):
    net(batch).sum().backward()
    time.sleep(0.03)
thread = threading.Thread(target=warm_up)
thread.start()
time.sleep(0.1)
if "repaired" in sys.argv:
    thread.join()
print("validating", file=sys.stderr, flush=True)
for batch in torch.utils.data.DataLoader(Pictures(), 8, num_workers=1, timeout=20):
    net(batch)
