import pytest

from rig.other_compilers import Jobs


@pytest.fixture
def jobs(cluster, libcuda, compiler):
    return Jobs(cluster.folder, libcuda, compiler)
