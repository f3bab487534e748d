"""Uses 2 s of CPU time in a second thread: 75% in `heavy`, 25% in `light`, and none in `nap`."""

import threading
import time


def burn(seconds: float) -> None:
    end = time.thread_time() + seconds
    while time.thread_time() < end:
        sum(range(2000))  # HOT


def heavy() -> None:
    burn(0.15)


def light() -> None:
    burn(0.05)


def nap() -> None:
    time.sleep(0.03)


def work() -> None:
    for _ in range(10):
        nap()
        heavy()
        light()


threading.Thread(target=work).start()
