"""Which encodings are read, which are refused, and compressed files."""

import bz2
import gzip
import json
import lzma

import pyarrow as pa
import pytest
from click.testing import CliRunner

from filterloop.api.filtering import filter
from filterloop.api.inspecting import inspect
from filterloop.cli.main import main
from filterloop.data.io import text_files
from filterloop.data.io.data_files import DataFile
from filterloop.errors import BadInput

FILLER = "A plain line of text\n" * 10_000
COMPRESSORS = {
    ".gz": gzip.compress,
    ".bz2": bz2.compress,
    ".xz": lzma.compress,
    ".zst": lambda content: pa.compress(content, "zstd", asbytes=True),
}


@pytest.fixture
def last_prompt(tmp_path):
    def read(content):
        (path := tmp_path / "rows.tsv").write_bytes(content)
        file = DataFile(path)
        return list(file.rows())[-1].fields["prompt"], file.warnings

    return read


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
@pytest.mark.parametrize("before", ["", FILLER], ids=["short", "late"])
def test_one_accent_is_read_in_each_documented_encoding(last_prompt, encoding, before):
    for word in ["€20"] if before else ["café", "€20", "Müller", "it\u2019s", "£5", "naïve", "10 ÷ 2"]:
        prompt, warnings = last_prompt(f"prompt\n{before}What is {word}?\n".encode(encoding))
        assert prompt == f"What is {word}?"
        assert len(warnings) == (encoding == "cp1252")


@pytest.mark.parametrize(
    "text",
    [
        '<meta charset="utf-16"> is odd',
        '<meta charset="utf-16le"> is even',
        '<meta charset="windows-1252"> café',
        "+AGEAYgBj- ~{<:Ky~}",
        "\x1b[1mbold\x1b[0m \x01\x02",
        "小明有几个苹果" * 9_000,
    ],
    ids=lambda text: text[:25],
)
def test_utf_8_is_never_taken_for_what_its_text_looks_like(last_prompt, text):
    assert last_prompt(f"prompt\n{text}\n".encode()) == (text, [])


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("りんごは何個ありますか", "shift_jis"),
        ("小明有几个苹果", "gbk"),
        ("사과는 몇 개입니까", "euc_kr"),
        ("Сколько яблок?", "cp1251"),
    ],
)
def test_another_encoding_is_refused_at_its_line(last_prompt, text, encoding):
    with pytest.raises(BadInput, match="line 10002: this is not UTF-8"):
        last_prompt(f"prompt\n{FILLER}{text}\n".encode(encoding))


@pytest.mark.parametrize("text", ["£1 + £1", "3 \xd7 4 ÷ 2", "déjà vu à Noël", "77.0°F"])
def test_windows_1252_is_read_however_its_signs_are_spread(last_prompt, text):
    assert last_prompt(("prompt\n" + f"{text}\n" * 100).encode("cp1252"))[0] == text


def test_a_latin_code_page_that_cannot_be_told_from_windows_1252_gets_the_warning(last_prompt):
    _, [warning] = last_prompt("prompt\nIle jabłek ma Małgosia?\n".encode("cp1250"))
    assert "were read as Windows-1252" in warning


@pytest.mark.parametrize(("first", "last", "line"), [("utf-8", "cp1252", 9002), ("cp1252", "utf-8", 2)])
def test_a_mix_is_refused_however_late_it_begins(last_prompt, first, last, line):
    with pytest.raises(BadInput, match=f"line {line}: this is not UTF-8"):
        last_prompt(("prompt\n" + "Un café au lait\n" * 9000).encode(first) + "Zoë\n".encode(last))


def test_filter_and_grade_say_what_was_assumed(tmp_path):
    (file := tmp_path / "rows.csv").write_text("prompt,completion,answer\nA café?,1,1\n", "cp1252")
    assert "Windows-1252" in filter(file, "none", tmp_path / "kept.csv").warnings[0]
    assert "Windows-1252" in CliRunner().invoke(main, ["grade", str(file), "--reward", "exact_match"]).stderr


@pytest.mark.parametrize("suffix", COMPRESSORS)
def test_compressed_parts_are_read_whole_and_written_again(tmp_path, suffix):
    parts = ["prompt\tanswer\nZoë, who?\t007\n", "Why?\t2\n"]
    (file := tmp_path / f"rows.tsv{suffix}").write_bytes(b"".join(COMPRESSORS[suffix](p.encode()) for p in parts))
    out = filter(file, "none", tmp_path / f"kept.tsv{suffix}").path
    assert out.read_bytes()[:2] == file.read_bytes()[:2]
    for path in (file, out):
        assert [(s.prompt, s.answer) for s in inspect(path).samples] == [("Zoë, who?", "007"), ("Why?", "2")]


@pytest.mark.parametrize("suffix", COMPRESSORS)
def test_a_compressed_file_that_is_cut_short_or_damaged_is_refused(tmp_path, suffix):
    whole = COMPRESSORS[suffix]("".join(json.dumps({"prompt": str(n**3)}) + "\n" for n in range(500)).encode())
    for content in (whole[:-5], whole[: len(whole) // 2], whole[:12] + b"\xff" * 40 + whole[52:]):
        (file := tmp_path / f"rows.jsonl{suffix}").write_bytes(content)
        with pytest.raises(BadInput, match="cut short or damaged"):
            inspect(file)


@pytest.mark.parametrize("suffix", COMPRESSORS)
def test_the_limit_on_a_row_holds_after_decompression(tmp_path, monkeypatch, suffix):
    monkeypatch.setattr(text_files, "LARGEST_ROW", 1 << 20)
    (file := tmp_path / "rows").write_bytes(COMPRESSORS[suffix](b'{"prompt": "a"}\n' + b"12345 " * 200_000))
    assert [row.problem for row in DataFile(file).rows()] == [None, "it is larger than 256 MiB"]
