import os
import shutil
import tempfile
from pathlib import Path

import pytest
from hypothesis import settings

from rig.ranks import Cluster

# torch asks DNS for the name of each connection, even on loopback, and a resolver that drops one stalls it for 5 s.
os.environ["RES_OPTIONS"] = "attempts:0"
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=100)
settings.load_profile("seeded")

SLOW = (
    *("end_to_end", "core/test_auto.py", "core/compilers/inductor", "core/compilers/test_verify.py"),
    *("core/archive/test_graphs.py", "core/archive/test_base_archives.py"),
)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    slow_paths = [Path(__file__).parent / name for name in SLOW]
    for item in items:
        if any(map(item.path.is_relative_to, slow_paths)) or item.get_closest_marker("inductor_imported"):
            item.add_marker(pytest.mark.slow)


@pytest.fixture(scope="session")
def libcuda(tmp_path_factory):
    from rig.driver import build_libcuda

    build_libcuda(folder := tmp_path_factory.mktemp("libcuda"))
    return folder


@pytest.fixture
def cluster(libcuda, request):
    # Not under tmp_path, whose long names overflow the address of the sockets that DataLoader workers make in TMPDIR.
    folder = Path(tempfile.mkdtemp(prefix="once-"))
    with_inductor = request.node.get_closest_marker("inductor_imported")
    yield Cluster(folder, libcuda, "rig.preload_inductor" if with_inductor else "rig.preload")
    shutil.rmtree(folder, ignore_errors=True)
