"""What `COMPILE_ONCE_AUTO=1` costs a process that never imports torch, and one that only imports it."""

import os
import statistics
import subprocess
import sys
import time


def milliseconds(code: str, auto: str) -> float:
    started = time.perf_counter()
    subprocess.run([sys.executable, "-c", code], env=os.environ | {"COMPILE_ONCE_AUTO": auto}, check=True)
    return 1e3 * (time.perf_counter() - started)


if __name__ == "__main__":
    for code, runs in (("pass", 200), ("import torch", 10)):
        pairs = [(milliseconds(code, ""), milliseconds(code, "1")) for _ in range(runs)]
        without, under = map(statistics.median, zip(*pairs, strict=True))
        print(f"{code}: {without:.1f} ms without, {under:.1f} ms with")
