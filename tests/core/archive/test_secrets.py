"""No secret in an archive's URL is shown or saved."""

import contextlib
import string
import traceback
from pathlib import Path
from urllib.parse import quote, unquote

import fsspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import compile_once
from compile_once.cli.main import main
from compile_once.core.doctor import archive as doctor
from compile_once.core.utils.urls import describe_failure, without_password
from rig import kernels

pytestmark = pytest.mark.any_stack

MARK = "Zq7Xw"  # Every part of a secret has this, and no other text does.
SHAPES = (
    "{scheme}://{secret}@host/kernels",
    "{scheme}://{secret}:@host/kernels",
    "{scheme}://{secret}:x-oauth-basic@host/kernels",
    "{scheme}://me:{secret}@host:22/kernels",
    "{scheme}://:{secret}@host/kernels",
    "{scheme}://host/kernels?sv=2024&sig={secret}",
    "{scheme}://host/kernels#{secret}",
    "{scheme}://host/kernels;AccountKey={secret}",
    "{scheme}://me:{secret}@host/kernels?token={secret}",
    "simplecache::{scheme}://me:{secret}@host/kernels",
    "zip://kernels::{scheme}://{secret}@host/all.zip",
)
marks = st.lists(st.text(string.punctuation + " \né", min_size=1, max_size=3), max_size=3)
secrets = marks.map(lambda between: MARK + "".join(each + MARK for each in between))
urls = st.builds(lambda shape, secret: shape.format(scheme="memory", secret=secret), st.sampled_from(SHAPES), secrets)


def has_secret(text):
    return MARK.lower() in text.lower()


@settings(max_examples=500)
@given(urls)
def test_no_part_of_a_secret_is_shown(url):
    assert not has_secret(without_password(url))
    assert not has_secret(repr(compile_once.Settings(archive=url)))
    assert not has_secret(repr(compile_once.Settings(base_archives=("/opt/kernels", url, url))))
    pieces = [url, quote(url), unquote(url).lower(), "x" * 280 + url, *url.split("/"), *url.split(":")]
    assert not any(has_secret(describe_failure(OSError(f"cannot reach {piece}"), url)) for piece in pieces)


@given(
    urls,
    st.sampled_from(["archive", "base_archives", "cache_dir", "report_file", "warmup"]),
    st.sampled_from([str, Path, list]),
)
def test_a_refused_value_is_echoed_without_its_secret(url, name, kind):
    for typed in (url, url.replace("memory", "s4"), f"{url}/$NO_SUCH_VARIABLE"):
        try:
            shown = repr(compile_once.core.settings.resolve({name: [typed] if kind is list else kind(typed)}, {}))
        except compile_once.SettingsError as error:
            shown = "".join(traceback.format_exception(error))
        assert not has_secret(shown)


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("sftp://me:p@ss@host:22/a", "sftp://me:***@host:22/a"),
        ("s3://AKIAKEY:ab/cd+e@bucket/a", "s3://***@bucket/a"),
        ("https://TOKEN@host/a", "https://***@host/a"),
        ("az://box/a?sv=1&sig=x", "az://box/a?***"),
        *((same, same) for same in ("s3://bucket/a", "https://host:9000/a", "/home/me@corp.com/a#1", "off")),
    ],
)
def test_the_place_can_still_be_read(url, shown):
    assert without_password(url) == shown


@pytest.mark.parametrize("start", list("/.~$"))
@pytest.mark.parametrize("mark", list("?#;"))
def test_a_list_of_archives_is_not_cut_at_a_comma_in_a_urls_parameters(mark, start):
    with pytest.raises(compile_once.SettingsError, match="%2C") as caught:
        compile_once.core.settings.resolve({"base_archives": f"memory://host/k{mark}sig={MARK},{start}{MARK}"}, {})
    assert not has_secret(str(caught.value))


def test_a_cause_with_no_secret_is_kept():
    assert describe_failure(OSError("Access Denied"), f"s3://me:{MARK}@bucket") == "OSError: Access Denied"


class Refusing(fsspec.AbstractFileSystem):
    """Quotes the end of the key alone, as a client does that takes it for a bucket's name."""

    protocol = "refusing"

    def ls(self, path, **_):
        raise ValueError(f"invalid bucket {path.split('/')[1]!r}")

    exists = ls


URL = f"refusing://me:{MARK}/{MARK}@host/kernels?sig={MARK}"


def test_a_job_logs_and_saves_no_secret(cluster):
    def scenario(rank):
        fsspec.register_implementation("refusing", Refusing)
        with compile_once.activate(archive=URL, report_file=rank.folder / "report.json") as job:
            rank.init_group()
            with compile_once.activate(archive=f"{URL}2"), job.barrier("step"):
                kernels.launch(0)
            print(job, job.settings, job.report(), repr(job.report()))

    outcome = cluster.run(scenario, ranks=2, nodes=2, env={"COMPILE_ONCE_STRICT": "0"})
    assert "reading the archive refusing://me:***@host/kernels?*** failed (ValueError" in outcome.log
    assert "is ignored" in outcome.log
    files = [path for path in cluster.folder.rglob("*") if path.is_file()]
    assert not [path for path in files if has_secret(path.read_text(errors="replace"))]


@pytest.mark.parametrize(
    "words",
    [
        ["cache", "stats", "--archive", URL],
        ["cache", "verify", "--json", f"--archive={URL}"],
        ["cache", "clear", "--archive", URL.replace("refusing", "memory")],
        ["cache", "prune", "--archive", URL.removeprefix("refusing://")],
        ["cache", "stats", "--cache-dir", URL],
        ["cache", "stats", URL],
        ["cache", "import", URL],
        ["report", URL],
    ],
)
def test_no_command_prints_a_secret(words, capsys):
    fsspec.register_implementation("refusing", Refusing)
    with contextlib.suppress(SystemExit):
        main(words)
    printed = "".join(capsys.readouterr())
    assert "***" in printed and not has_secret(printed)


def test_the_doctor_finds_no_secret():
    fsspec.register_implementation("refusing", Refusing)
    finding = doctor.check(URL, compile_once.Settings(), "0" * 16, [])
    assert "cannot be reached" in finding.text and not has_secret(repr(finding))
