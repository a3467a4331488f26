"""The formats of entries and winners."""

import hashlib
import json
import shutil
import struct
import tracemalloc
import zlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from compile_once.core.cache import entry
from compile_once.core.cache.checksums import Checksums
from compile_once.core.cache.node_cache import NodeCache
from compile_once.core.compilers.autotune.results import AutotuneResult, median
from compile_once.core.errors import DamagedEntryError
from rig.programs import SAMPLES

ENTRIES_V1 = SAMPLES / "v1"

pytestmark = pytest.mark.any_stack

file_sets = st.dictionaries(st.from_regex(r"\w{1,12}\.[a-z]{1,5}", fullmatch=True), st.binary(), min_size=1, max_size=6)


def forged(listing, payload=b""):
    body = json.dumps({"format": 1, "name": "key", "files": listing}).encode()
    manifest = hashlib.sha256(body).hexdigest().encode() + b"\n" + body
    return b"CO1E" + struct.pack(">I", len(manifest)) + manifest + zlib.compress(payload)


@given(file_sets)
def test_files_come_back_in_order(files):
    assert list(entry.decode("key", entry.encode("key", files)).items()) == list(files.items())


@given(file_sets, st.data())
def test_damage_in_transit_never_gives_other_files(files, data):
    encoded = bytearray(entry.encode("key", files))
    at = data.draw(st.integers(0, len(encoded) - 1))
    if data.draw(st.booleans()):
        del encoded[at:]
    else:
        encoded[at] ^= 1 << data.draw(st.integers(0, 7))
    try:
        assert entry.decode("key", bytes(encoded)) == files
    except DamagedEntryError as error:
        assert str(error)


@given(st.recursive(st.none() | st.floats() | st.integers() | st.text(), st.lists, max_leaves=8))
def test_a_manifest_of_any_shape_is_refused_with_our_error(listing):
    with pytest.raises(DamagedEntryError):
        entry.decode("key", forged(listing))


@pytest.mark.parametrize("name", ["../up", "/etc/x", "a/b", "..", "", "nul\0", "x" * 300, entry.MANIFEST])
def test_names_that_leave_the_folder_are_refused(name):
    with pytest.raises(DamagedEntryError, match="not a plain file name"):
        entry.decode("key", forged([[name, 0, hashlib.sha256(b"").hexdigest()]]))


def test_an_entry_is_tied_to_its_name():
    with pytest.raises(DamagedEntryError, match="not that of other"):
        entry.decode("other", entry.encode("key", {"a": b"1"}))


@pytest.mark.parametrize(
    ("declared", "message"), [(10, "checksum"), (50 << 20, "100-fold"), (1 << 40, "at most 256 MiB")]
)
def test_no_more_is_inflated_than_is_declared_and_allowed(declared, message):
    bomb = forged([["a", declared, "0" * 64]], bytes(50 << 20))
    tracemalloc.start()
    with pytest.raises(DamagedEntryError, match=message):
        entry.decode("key", bomb)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1 << 20


def test_files_that_compress_too_well_are_sent_as_they_are():
    files = {"zeros": bytes(3 << 20)}
    assert entry.decode("key", entry.encode("key", files)) == files


@given(st.lists(st.floats(0, allow_nan=False), min_size=1, max_size=8), st.data())
def test_a_tuner_that_takes_the_least_timing_takes_the_winner(timings, data):
    finalists = sorted(data.draw(st.sets(st.sampled_from(range(len(timings))), min_size=1)))
    result = AutotuneResult.from_timings([[timing] * 3 for timing in timings], finalists)
    chosen = min(range(len(timings)), key=result.timing)
    assert chosen == result.winner or median(result.timing(result.winner)) == float("inf")


def test_the_samples_of_format_1_open(tmp_path):
    cache = NodeCache(shutil.copytree(ENTRIES_V1, tmp_path / "cache"), tmp_path / "staging")
    expected = {"add.cubin": b"\x7fELF\x00\x01", "add.json": b'{"name": "add"}'}
    assert cache.read("KERNEL").files == expected
    assert entry.decode("KERNEL", (ENTRIES_V1 / "KERNEL.wire").read_bytes()) == expected
    assert AutotuneResult.read(cache.read("winner-0").files, 2) == AutotuneResult(
        1, [[float("inf")] * 3, [0.5, 0.25, 1.0]]
    )


def test_the_sample_of_a_checksum_file_of_format_1_opens(tmp_path):
    shutil.copytree(SAMPLES / "seals-v1", tmp_path / "private/seals-v1")
    checksums = Checksums(tmp_path / "private")
    assert [checksums.verify("ab/kernel.py", data) for data in (b"code", b"cod3")] == [True, False]
    checksums.close()
