"""Run some files' tests in several processes, since each spends its time on compiling and needs little of the GPU."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor, as_completed

_PYTEST = (sys.executable, "-m", "pytest", "-p", "no:cacheprovider")
_MAX_PROCESSES = 16


def run_side_by_side(paths: list[str]) -> int:
    listing = subprocess.check_output([*_PYTEST, "--collect-only", "-q", *paths], text=True)
    tests = [line for line in listing.splitlines() if "::" in line]
    processes = min(len(tests), len(os.sched_getaffinity(0)), _MAX_PROCESSES)
    # Each process would otherwise start a compiler worker and a thread for every core.
    environment = os.environ | {"TORCHINDUCTOR_COMPILE_THREADS": "1", "OMP_NUM_THREADS": "1"}

    def run(share: list[str]) -> subprocess.CompletedProcess[str]:
        command = [*_PYTEST, "-q", "-rA", "--tb=short", "--show-capture=no", "--disable-warnings", *share]
        return subprocess.run(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)

    has_failed = False
    with ThreadPoolExecutor(processes) as workers:
        for finished in as_completed(workers.submit(run, tests[first::processes]) for first in range(processes)):
            print(finished.result().stdout, flush=True)
            has_failed |= finished.result().returncode != 0
    return int(has_failed)


if __name__ == "__main__":
    sys.exit(run_side_by_side(sys.argv[1:]))
