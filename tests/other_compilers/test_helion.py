"""Helion's search needs a GPU. Its own context manager runs here, around Triton kernels that stand for candidates."""

import contextlib
from unittest import mock

import pytest

import compile_once
from rig import kernels

pytestmark = pytest.mark.kernels


@pytest.mark.parametrize("keeps_all", [False, True])
def test_only_what_helion_keeps_is_kept_and_archived(cluster, keeps_all):
    def scenario(rank):
        # Helion has one as a dataclass's default, which Python 3.11 refuses since it has no hash.
        with mock.patch("types.MappingProxyType", type("Proxy", (dict,), {"__hash__": object.__hash__})):
            from helion._compiler.triton.backend import TritonBackend

        with compile_once.activate(archive=str(rank.folder / "archive")):
            with TritonBackend().make_ephemeral_cache() or contextlib.nullcontext():
                for candidate in range(3):
                    kernels.launch(candidate)
            kernels.scale.device_caches.clear()  # As Helion does for the winner.
            kernels.launch(1)

    env = {"HELION_KEEP_CACHE": str(int(keeps_all))}
    cluster.run(scenario, env=env)
    assert len(list(cluster.folder.rglob("*.cubin"))) == (3 if keeps_all else 1)
    on_a_new_node = cluster.run(scenario, env=env | {"TRITON_CACHE_DIR": str(cluster.folder / "new")})
    assert len(on_a_new_node.compiles) == (0 if keeps_all else 3)
