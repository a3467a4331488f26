"""The kinds of generated program.

Each is a module with `check(cluster, seeds, *, device, verify)`. That runs the seeds on stock and with the library, and
returns a `Counter`, a line for each fault, and the set of reasons for which anything was not shared.
"""

import contextlib
import importlib
import importlib.util
import io
import tempfile
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from rig.ranks import Cluster


@dataclass(frozen=True)
class Kind:
    module: str
    count: int  # The seeds that `make test-twins` runs.
    needs: str = "torch"
    preload: str = "rig.preload"

    def is_installed(self):
        return bool(importlib.util.find_spec(self.needs))

    def check(self, cluster, seeds, *, device="cpu", verify=False):
        return importlib.import_module(self.module).check(cluster, seeds, device=device, verify=verify)

    def check_in_new_folder(self, seeds, device, verify):
        from rig.driver import build_libcuda

        output = io.StringIO()
        with tempfile.TemporaryDirectory(prefix="twins-") as folder, contextlib.redirect_stdout(output):
            libcuda = Path(folder, "libcuda")
            libcuda.mkdir()
            build_libcuda(libcuda)
            try:
                return self.check(Cluster(Path(folder), libcuda, self.preload), seeds, device=device, verify=verify)
            except AssertionError as error:
                return Counter(), [f"seeds {seeds}: {error}\n{output.getvalue()[-3000:]}"], set()


KINDS = {
    "graphs": Kind("twins.jobs", 560, preload="rig.preload_inductor"),
    "tuners": Kind("twins.tuners", 200),
    "lightning": Kind("twins.trainers.lightning", 200, needs="lightning"),
    "transformers": Kind("twins.trainers.transformers", 200, needs="accelerate"),
    "composer": Kind("twins.trainers.composer", 200, needs="composer"),
}
