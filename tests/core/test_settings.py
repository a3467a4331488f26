import inspect
import os
import pickle
import subprocess
import sys
from pathlib import Path

import pytest

import compile_once
from compile_once.core import settings

pytestmark = pytest.mark.any_stack


@pytest.mark.parametrize(
    ("name", "value", "expected"),
    [
        ("warmup", "maybe", "true or false"),
        ("strict", 2, "true or false"),
        ("leader_grace_s", -1, "a number of seconds"),
        ("leader_grace_s", True, "a number of seconds"),
        ("wait_timeout_s", "2m", "with no unit"),
        ("wait_timeout_s", "1,5", "a number of seconds"),
        ("wait_timeout_s", 0, "above 0"),
        ("barrier_timeout_s", float("inf"), "from 0 to 604800"),
        ("barrier_timeout_s", float("nan"), "a number of seconds"),
        ("cache_dir", "", "the path of a folder"),
        ("cache_dir", 7, "the path of a folder"),
        ("cache_dir", "s3://bucket/cache", "not a URL"),
        ("cache_dir", "$NO_SUCH_VARIABLE/cache", "$NO_SUCH_VARIABLE is not"),
        ("cache_dir", "off", "not a switch"),
        ("report_file", "1", "a file of that name is ./1"),
        ("archive", True, "a folder such as"),
        ("archive", "s4://bucket/kernels", "it has no 's4'"),
        ("archive", "s3://", "a URL with a place in it"),
        ("archive", Path("s3://bucket/kernels"), "a string such as 's3://"),
        *[(name, "disabled", "or off") for name in ("archive", "base_archives")],
        *[
            ("archive", typo, "a string such as 's3://")
            for typo in ("s3//b/k", "s3:b/k", "://b/k", "s3;//b", "s3 ://b")
        ],
        *[(name, "~nobody-here/k", "Write the whole path") for name in ("archive", "cache_dir", "report_file")],
        *[
            ("archive", quoted, "no quotes")
            for quoted in ("\u201c/shared/k\u201d", "\u2018s3://b/k\u2019", '"/k', "s3://b'")
        ],
        ("archive", "\ufeff/shared/k", "no invisible character"),
        ("archive", "{{ .Values.archive }}", "no template"),
        ("archive", "/opt/kernels,/team/kernels", "Several go into base_archives"),
        ("base_archives", "/opt/kernels:/team/kernels", "with commas between them"),
        ("base_archives", "[/opt/kernels, /team/kernels]", "no brackets"),
        ("base_archives", "/opt/kernels,s3//b/k", "a string such as 's3://"),
        ("base_archives", [f"/k{number}" for number in range(9)], "at most 8"),
        ("archive_limit_gb", "50GB", "with no unit"),
        ("store_limit_mb", 0, "above 0"),
        ("report_file", "/", "the path of a file"),
    ],
)
def test_a_bad_value_is_echoed_with_what_was_expected(name, value, expected):
    with pytest.raises(compile_once.SettingsError) as caught:
        compile_once.activate(**{name: value})
    assert f"{name}={value!r}" in str(caught.value) and expected in str(caught.value)
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


def test_a_bad_variable_is_named():
    with pytest.raises(compile_once.SettingsError, match="COMPILE_ONCE_WARMUP='2'"):
        settings.resolve({}, {"COMPILE_ONCE_WARMUP": "2"})


def test_a_misspelt_keyword_is_refused_with_the_nearest_one():
    with pytest.raises(compile_once.SettingsError, match="Did you mean warmup"):
        compile_once.activate(warm_up=True)


@pytest.mark.parametrize("name", ["COMPILE_ONCE_CACHEDIR", "compile_once_cache_dir", "COMPILEONCE_CACHE_DIR"])
def test_a_misspelt_variable_is_pointed_out(name, monkeypatch, caplog):
    monkeypatch.setenv(name, "/x")
    compile_once.activate(disable=True)
    assert f"{name} is set" in caplog.text and "Did you mean COMPILE_ONCE_CACHE_DIR?" in caplog.text


def test_a_keyword_wins_except_for_disable():
    variables = {"COMPILE_ONCE_WARMUP": "1", "COMPILE_ONCE_STRICT": "1", "COMPILE_ONCE_DISABLE": "1"}
    chosen = settings.resolve({"warmup": False, "strict": None, "disable": False}, variables)
    assert (chosen.warmup, chosen.strict, chosen.disable) == (False, True, True)


def test_values_are_read_as_people_type_them(monkeypatch):
    monkeypatch.setenv("SCRATCH", "/scratch")
    variables = {"COMPILE_ONCE_WARMUP": " Yes\r", "COMPILE_ONCE_WAIT_TIMEOUT_S": '"1e2"', "COMPILE_ONCE_STRICT": ""}
    chosen = settings.resolve({"cache_dir": Path("${SCRATCH}/k/")}, variables)
    assert chosen == compile_once.Settings(cache_dir="/scratch/k", warmup=True, wait_timeout_s=100)


@pytest.mark.parametrize(
    ("typed", "meant"), [(False, "off"), ("None", "off"), ("file:///a/b/", "/a/b"), (" gs://a/b/", "gs://a/b")]
)
def test_archives_are_read_as_people_type_them(typed, meant):
    assert settings.resolve({"archive": typed}, {}).archive == meant


@pytest.mark.parametrize(
    "typed", ["/a,gs://b/c", " /a/ , gs://b/c/,\r", '"/a,,gs://b/c,/a"', "file:///a,none,gs://b/c"]
)
def test_a_list_of_archives_is_read_as_people_type_it(typed):
    clean = settings.resolve({"base_archives": [Path("/a"), "gs://b/c"]}, {})
    assert settings.resolve({}, {"COMPILE_ONCE_BASE_ARCHIVES": typed}) == clean
    assert clean.base_archives == ("/a", "gs://b/c")


@pytest.mark.parametrize("word", ["none", "None", "null", " NULL\r", '"null"', "<nil>", "$LEFT_OUT"])
def test_a_word_for_nothing_is_not_a_path(word, monkeypatch):
    monkeypatch.setenv("LEFT_OUT", "None")
    variables = {settings.variable_of(name): word for name in ("cache_dir", "report_file", "archive")}
    assert settings.resolve({}, variables) == compile_once.Settings(archive="off")


def test_a_report_can_be_switched_off_and_a_folder_can_be_named_none():
    assert settings.resolve({}, {"COMPILE_ONCE_REPORT_FILE": "off"}).report_file is None
    for typed in ("./none", Path("none")):
        assert settings.resolve({"cache_dir": typed}, {}).cache_dir == str(Path.cwd() / "none")


def test_every_setting_is_a_keyword_of_the_front_doors():
    from compile_once.callbacks.lightning import CompileOnce

    for door in (compile_once.activate, CompileOnce):
        assert list(inspect.signature(door).parameters) == list(settings.FIELDS)


def test_disabled_nothing_fails(monkeypatch):
    from compile_once.callbacks.lightning import CompileOnce

    for name in settings.FIELDS:
        monkeypatch.setenv(settings.variable_of(name), "$NO_SUCH_VARIABLE/?")
    monkeypatch.setenv("COMPILE_ONCE_DISABLE", ' "Yes"\r')
    keywords = {"warm_up": True, "wait_timeout_s": "2m", "archive": object(), "disable": "maybe"}
    assert pickle.loads(pickle.dumps(CompileOnce(**keywords))).job.settings == compile_once.Settings(disable=True)
    with compile_once.activate(**keywords) as job, job.barrier(""), job.step(None, 0):
        assert job.warm_up(None) is False
        assert job.choose("fast", "safe", probe=["safe"].index, ranks=[7]) == "safe"
    assert not job.report().ranks


def test_disabled_a_script_runs_and_no_command_guesses_what_to_delete(tmp_path):
    (script := tmp_path / "train.py").write_text("import sys; print('torch' in sys.modules)")
    variables = {"COMPILE_ONCE_DISABLE": "1", "COMPILE_ONCE_CACHE_DIR": "$NO_SUCH_VARIABLE/kernels"}

    def command(*words):
        words = [sys.executable, "-m", "compile_once", *words]
        return subprocess.run(words, env=os.environ | variables, capture_output=True, text=True)

    assert command("run", script).stdout == "False\n"
    assert "$NO_SUCH_VARIABLE is not" in command("cache", "clear", "--dry-run").stderr


def test_the_keyword_disables_as_well_unless_the_variable_says_no():
    variables = {"COMPILE_ONCE_WARMUP": "2"}
    assert settings.resolve({"disable": True}, variables).disable
    with pytest.raises(compile_once.SettingsError, match="COMPILE_ONCE_WARMUP"):
        settings.resolve({"disable": True}, variables | {"COMPILE_ONCE_DISABLE": "0"})
