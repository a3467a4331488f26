"""The formats of the archive, and many jobs at work on one archive."""

import hashlib
import json
import random
import shutil
import struct
import threading
import tracemalloc
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from compile_once.core.archive import eviction
from compile_once.core.archive.formats import old_graphs, pack
from compile_once.core.archive.formats.kernels import MERGED_AT_ONCE, PackIndex, PackWriter, merging_seldom
from compile_once.core.archive.storage import open_storage
from compile_once.core.cache import entry
from compile_once.core.errors import DamagedEntryError
from rig.programs import SAMPLES

pytestmark = pytest.mark.any_stack

STACK = "0123456789abcdef"
SAMPLE = SAMPLES / "archive-v1"
contents = st.dictionaries(st.from_regex(r"\w{1,12}", fullmatch=True), st.binary(), min_size=1, max_size=5)


def encoded(name, data=None):
    return name, entry.encode(name, {"file": name.encode() if data is None else data})


def opened(data, scope="here"):
    return pack.Pack(lambda start, end: data[start:end], len(data), scope)


def forged(entries, body=b""):
    index = json.dumps({"format": 1, "scope": "here", "entries": entries}).encode()
    return b"CO1P" + struct.pack(">I", len(index)) + hashlib.sha256(index).digest() + index + body


def collection_of(location, skipped=None):
    return PackIndex(open_storage(str(location)), STACK, skipped or (lambda *why: pytest.fail(str(why))))


def add_job(location, scratch, *batches):
    scratch.mkdir()
    contribution = PackWriter(collection := collection_of(location), scratch)
    for names in batches:
        contribution.add(map(encoded, names))
        collection.update_catalogue(scratch)


@pytest.fixture(scope="module")
def packed(tmp_path_factory):
    def make(entries, scope="here"):
        pack.write(path := folder / "pack", scope, entries)
        return path.read_bytes()

    folder = tmp_path_factory.mktemp("packs")
    return make


@given(contents, st.data())
def test_entries_come_back_and_damage_never_gives_other_bytes(packed, wanted, draw):
    data = bytearray(packed(encoded(*each) for each in wanted.items()))
    assert {name: opened(bytes(data)).files(name)["file"] for name in wanted} == wanted
    at = draw.draw(st.integers(0, len(data) - 1))
    data[at : draw.draw(st.sampled_from([at, at + 1, len(data)]))] = draw.draw(st.binary(max_size=3))
    for name in wanted:
        try:
            assert opened(bytes(data)).files(name)["file"] == wanted[name]
        except DamagedEntryError as error:
            assert str(error)


@given(st.recursive(st.none() | st.floats() | st.integers() | st.text(), st.lists, max_leaves=8))
def test_an_index_of_any_shape_is_refused_with_our_error(entries):
    with pytest.raises(DamagedEntryError):
        opened(forged(entries, b"x")).files("name")


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (forged([["../up", 0]]), "not a plain file name"),
        (forged([["a", 1 << 40]]), "size is not from 0"),
        (forged([["a", -1], ["b", 1]]), "size is not from 0"),
        (forged([["a", 0]] * 50_001), "more than 50000 entries"),
        (b"CO1P\xff\xff\xff\xff" + bytes(32), "at most 16 MiB"),
        (b"CO2P" + forged([])[4:], "not a pack of format 1"),
    ],
    ids=range(6),
)
def test_names_and_sizes_past_the_limits_are_refused_in_little_memory(data, message):
    tracemalloc.start()
    with pytest.raises(DamagedEntryError, match=message):
        opened(data)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10 << 20


def test_a_pack_is_tied_to_its_stack(packed):
    with pytest.raises(DamagedEntryError, match="for another"):
        opened(packed([encoded("a")]), "another")


@given(st.lists(st.integers(1, 2000), max_size=150))
@settings(max_examples=10)
def test_graphs_are_uploaded_at_most_twice_in_few_packs(tmp_path_factory, sizes):
    folder, uploaded = tmp_path_factory.mktemp("packs"), []
    writer = PackWriter(collection := collection_of(folder / "archive"), folder, merging_seldom)
    for number, size in enumerate([*sizes, *[100] * 40]):
        uploaded += writer.add([encoded(str(number), random.Random(number).randbytes(size))])
    assert max(Counter(uploaded).values()) <= 2 and all(map(collection.find, uploaded))
    assert len(collection.packs) < 2 * MERGED_AT_ONCE


def test_a_job_opens_no_more_of_an_archive_ten_times_as_large(tmp_path):
    def files_read():
        collection, read = collection_of(tmp_path / "archive"), set()
        original = collection.storage.read
        collection.storage.read = lambda path, *span: (read.add(path), original(path, *span))[1]
        assert collection.find("0-7")[1] == {"file": b"0-7"} and collection.find("unknown") is None
        return len(read)

    counts = []
    for job in range(60):
        add_job(tmp_path / "archive", tmp_path / str(job), [f"{job}-{number}" for number in range(20)])
        counts.append(files_read())
    assert max(counts[6:]) == max(counts[:8]) <= 5
    (catalogue,) = (tmp_path / "archive").rglob("*.catalogue")
    for damaged in (catalogue.read_bytes()[:-9] + bytes(9), b""):
        catalogue.write_bytes(damaged)
        assert files_read() > 5
    add_job(tmp_path / "archive", tmp_path / "mends", ["more"])
    assert files_read() <= 5


@pytest.mark.parametrize("kind", ["folder", "url"])
def test_jobs_that_write_read_and_prune_at_once_lose_nothing(tmp_path, kind):
    location = tmp_path / "archive" if kind == "folder" else f"file://{tmp_path}/archive"
    added, done = [], threading.Event()

    def write(job):
        def batches():
            for batch in range(8):
                yield (names := [f"{job}-{batch}-{number}" for number in range(3)])
                added.extend(names)

        (scratch := tmp_path / str(job)).mkdir()
        contribution = PackWriter(collection := collection_of(location, lambda *_: None), scratch)
        for names in batches():
            contribution.add(map(encoded, names))
            collection.update_catalogue(scratch)

    def read(seed):
        dice = random.Random(seed)
        while not done.is_set():
            known = list(added)
            collection = collection_of(location, lambda *_: None)
            for name in dice.sample(known, min(5, len(known))):
                assert collection.find(name)[1] == {"file": name.encode()}

    def prune():
        while not done.is_set():
            assert not eviction.prune(open_storage(str(location)), 1)

    with ThreadPoolExecutor(8) as pool:
        others = [pool.submit(read, 0), pool.submit(read, 1), pool.submit(prune)]
        try:
            list(pool.map(write, range(4)))
        finally:
            done.set()
        for other in others:
            other.result()
    collection = collection_of(location)
    assert len(added) == 96 and all(map(collection.find, added)) and len(collection.packs) <= 4 * 3


def test_pruning_leaves_what_is_not_ours(tmp_path, monkeypatch):
    add_job(tmp_path / "archive", tmp_path / "job", ["a"])
    (ours,) = (tmp_path / "archive").rglob("*.pack")
    theirs = [ours.with_name("notes.pack"), tmp_path / "archive/v1/model.ckpt"]
    for path in [*theirs, draft := ours.with_name(f"{pack.new_name()}.pack.draft")]:
        path.write_text("x")
    monkeypatch.setattr(eviction, "IN_USE_S", -60)
    eviction.prune(storage := open_storage(str(tmp_path / "archive")), 1 << 30)
    assert ours.exists() and not draft.exists()
    eviction.prune(storage, 0)
    assert not ours.exists() and all(path.exists() for path in theirs)


def test_the_sample_of_format_1_opens(tmp_path):
    storage = open_storage(str(shutil.copytree(SAMPLE, tmp_path / "archive")), trust_others=True)
    collection = PackIndex(storage, STACK, lambda *why: pytest.fail(str(why)))
    assert [collection.find(name)[1] for name in "abcd"] == [{"file": name.encode()} for name in "abcd"]
    assert collection._catalogue.holders("a")
    (graphs,) = old_graphs.packs_of(storage, STACK, 1, 2, ["train.py"])
    assert old_graphs.Section(storage, *graphs, 1).files_in("fxgraph/a") == [b"graph"]
    assert not any(eviction.find_damage(storage, holding) for holding in eviction.list_items(storage))
