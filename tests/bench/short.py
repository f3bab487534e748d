"""Runs short Python processes one after another, and prints the time. Usage: short.py COUNT"""

import subprocess
import sys
import time

if __name__ == "__main__":
    start_ns = time.monotonic_ns()
    for _ in range(int(sys.argv[1])):
        subprocess.run([sys.executable, "-c", "pass"], check=True)
    print(time.monotonic_ns() - start_ns)
