"""Times `compile-once report FOLDER` on copies of one job's report: many_reports.py REPORT [COPIES]"""

import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path


def main(report: str, copies: str = "10000") -> None:
    with tempfile.TemporaryDirectory() as folder:
        for number in range(int(copies)):
            shutil.copy(report, Path(folder, f"{number}.json"))
        for options in ([], ["--json"], ["--html", f"{folder}/page.html"]):
            started = time.monotonic()
            subprocess.run(
                [sys.executable, "-m", "compile_once", "report", folder, *options], check=True, capture_output=True
            )
            print(f"{time.monotonic() - started:.1f} s {' '.join(options[:1])}")


if __name__ == "__main__":
    main(*sys.argv[1:])
