"""What `import lowtide` and installing add to a process that has imported torch. Prints JSON."""

import json
import statistics
import subprocess
import sys

_PROGRAM = """
import time, torch
start = time.perf_counter()
import lowtide
lowtide.install()
print(1e3 * (time.perf_counter() - start))
"""

if __name__ == "__main__":
    _filling_caches, *times = (
        float(subprocess.check_output([sys.executable, "-c", _PROGRAM])) for _ in range(6)
    )
    json.dump({"median_ms": statistics.median(times), "worst_ms": max(times)}, sys.stdout)
