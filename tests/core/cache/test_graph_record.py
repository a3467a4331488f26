"""The record of the name under which a graph was made."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from compile_once.core.cache import eviction, graph_record
from compile_once.core.cache.checksums import Checksums
from compile_once.core.cache.graph_record import GraphRecord
from rig.programs import SAMPLES

pytestmark = pytest.mark.any_stack
RECORDS = st.builds(
    GraphRecord, st.text(), st.none() | st.text(), st.text(), st.tuples(st.text()), st.floats(0, 1e9), st.text()
)


@given(RECORDS, st.integers(0, 1000), st.binary(max_size=4))
def test_a_record_reads_back_and_a_damaged_one_raises_nothing(record, at, noise):
    data = record.to_bytes()
    assert graph_record.parse(data) == record
    assert graph_record.parse(data[: at % len(data)]) is None
    assert isinstance(graph_record.parse(data[:at] + noise + data[at + 1 :]), GraphRecord | None)


def test_the_sample_of_format_1_opens():
    expected = GraphRecord("graph-a1-2-3", "graph-a1-2-3-0", "{'s0': 8}", ("graph-f4-5-6-0",), 1.5, "7" * 64)
    assert graph_record.read(SAMPLES, "aotautograd/a1/entry") == expected


def test_a_record_is_evicted_with_its_graph(tmp_path):
    checksums = Checksums(private_dir := tmp_path / "private")
    GraphRecord("name").write(private_dir, "fxgraph/a/b/c")
    checksums.put("fxgraph/a/b/c", b"graph")
    checksums.close()
    cache_dir = eviction.InductorDir(private_dir)
    assert [cache_dir.find_damage(item) for item in cache_dir.items()] == [None]
    assert eviction.prune(cache_dir, 0) and graph_record.read(private_dir, "fxgraph/a/b/c") is None
