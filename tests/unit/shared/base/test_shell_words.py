"""Splitting typed and pasted text into words, for a service's command and for a sweep file."""

import random
import shlex

import pytest

from gpuslice_launcher.detached import sweep
from gpuslice_shared.base.errors import BadInput
from gpuslice_shared.spec import files
from gpuslice_shared.spec.service import ServiceSpec

WORDS = ["serve", "--port", "{port}", "--len", "8"]


def command(text):
    return list(ServiceSpec.parse({"name": "s", "command": text}).command)


def job(text):
    (row,) = sweep.parse(text.encode(), "f")
    return row


def command_in_file(folder, style, *lines):
    path = folder / "s.yaml"
    path.write_bytes("\r\n  ".join([f"name: s\r\ncommand: {style}", *lines]).encode() + b"\r\n")
    return list(files.load(ServiceSpec, path).command)


@pytest.mark.parametrize("split", [command, job])
@pytest.mark.parametrize(
    "text",
    [
        "serve \\\n  --port {port} \\\n  --len 8\n",
        "serve \\\r\n  --port {port} \\ \t\r\n  --len 8 \\\r\n",
        "serve\\\n  --port {port} \\\xa0\n--len 8 \\",
        "# It\u2019s \u201cnew\u201d \u2014 isn't it?\nserve \\ # why\n  --port {port} --len 8  # it's short\n",
        "serve --port {port} \\\n  # --eager \\\n  --len 8",
        "serve\xa0--port\u202f{port}\u3000\xa0--len\u20098",
        "\ufeffserve\u200b \u200b--port {port}\u200e --len 8\u200d\n\u200b\n",
    ],
)
def test_pasted_text_gives_the_words_that_were_meant(split, text):
    assert split(text) == WORDS


@pytest.mark.parametrize("split", [command, job])
@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("a \u2013port 1", "dash, U.2013 en dash"),
        ("a --max\u2011len 1", "non-breaking hyphen"),
        ("a --lr 1e\u22123", "minus sign"),
        ("a \u201cb c\u201d", "curly quote, U.201C"),
        ("a --x=\u2018b\u2019", "curly quote"),
        ('a "b c\u201d', "closing quotation; a curly quote"),
        ("a '{\u201ck\u201d: 1}'", "JSON has a curly quote"),
        ("a --port\u200b1", "zero width space"),
        ("a --po\xadrt", "soft hyphen"),
        ("\x1b[200~a", "U.001B control"),
        ("sh\xa0-c\xa0'a\xa0b'", "no-break space"),
        ("a\\\n--b", "backslash joins two lines"),
        ("a\\ --b", "backslash joins a word"),
        ("a `# why` \\\n b", "backticks"),
    ],
)
def test_text_whose_meaning_is_uncertain_is_refused_by_name(split, text, cause):
    with pytest.raises(BadInput, match=cause):
        split(text)


@pytest.mark.parametrize("split", [command, job])
def test_quotes_keep_any_character_and_other_languages_need_none(split):
    quoted = ["# a", "\u201cb\u201d \u2013 c\xa0!", "d\u200be", ""]
    bare = ["run#2", "don\u2019t", "\u0645\u06cc\u200c\u0631\u0648\u0645", "\U0001f469\u200d\U0001f4bb"]
    assert split(" ".join([shlex.join(quoted), *bare])) == quoted + bare


@pytest.mark.parametrize("split", [command, job])
def test_plain_text_is_split_as_shlex_does(split):
    chance = random.Random(0)
    pieces = ["a", "-b", " ", "\t", "'c \"\\d'", '"e \\" \\\\f \\g \'"', "h\\ i", "\\'", "\\\\", "j#", "$k", "''"]
    for _ in range(300):
        text = "x" + "".join(chance.choices(pieces, k=8))
        assert split(text) == shlex.split(text), text


def test_a_yaml_block_may_have_comments_and_backslashes(tmp_path):
    assert command_in_file(tmp_path, "|", "serve", "  --port {port}  # not --host", "# --eager", "--len 8") == WORDS
    assert command_in_file(tmp_path, ">", "serve \\", "--port {port} \\", "--len 8") == WORDS
    assert command_in_file(tmp_path, ">", "sh -c 'a \\", "b'") == ["sh", "-c", "a  b"]
    assert command_in_file(tmp_path, "|", "sh -c 'a # b", "c'") == ["sh", "-c", "a # b\nc"]


@pytest.mark.parametrize(
    "lines", [("serve # why", "model"), ("serve # why", "--port 1", "  --len 8"), ("serve", "  --colour #fff")]
)
def test_a_comment_never_swallows_arguments(tmp_path, lines):
    with pytest.raises(BadInput, match=r"s\.yaml:2: command: .*comment"):
        command_in_file(tmp_path, ">", *lines)


def test_the_words_that_an_earlier_release_stored_stay_as_they_are():
    stored = ["serve", "#", "why", "\u2013port\xa01", "\u201ca\u201d", "b\u200bc", "\\", "d\ne"]
    assert command(stored) == stored


def test_a_continued_line_is_one_job_and_counts_once():
    rows = sweep.parse(b"a \\\r\r\n b\r\r\n" + b"c \\\n d\n" * (sweep.MAX_JOBS // 2), "f")
    assert (rows[:2], len(rows)) == ([["a", "b"], ["c", "d"]], sweep.MAX_JOBS // 2 + 1)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("b \\\n\n c", "continues on a line without arguments"),
        ("b \\\n # why\n c", "continues on a line without arguments"),
        ("b # why \\\n c", "backslash in a comment"),
        ("b \\ c", "middle of the line"),
        ("it's\nit's", "no closing quotation"),
    ],
)
def test_a_sweep_whose_jobs_cannot_be_told_apart_is_refused_at_the_line(text, cause):
    with pytest.raises(BadInput, match=f"f:3: .*{cause}"):
        sweep.parse(f"a \\\n 1\n{text}".encode(), "f")
