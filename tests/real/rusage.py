"""Runs a command, and prints the kernel's own accounting of it as JSON."""

import json
import os
import sys

BLOCK_BYTES = 512

output_to_stderr = [(os.POSIX_SPAWN_DUP2, 2, 1)]
pid = os.posix_spawnp(sys.argv[1], sys.argv[1:], os.environ, file_actions=output_to_stderr)
_, status, usage = os.wait4(pid, 0)
accounting = {
    "pid": pid,
    "minor": usage.ru_minflt,
    "major": usage.ru_majflt,
    "sleeps": usage.ru_nvcsw,
    "read_bytes": usage.ru_inblock * BLOCK_BYTES,
}
print(json.dumps(accounting))
sys.exit(os.waitstatus_to_exitcode(status))
