import csv
import io
import json

import pytest

from hf_exq.corpus import files
from hf_exq.corpus.documents import MOST_CHARACTERS
from hf_exq.corpus.files import read_calibration, read_documents

TEXTS = ["Река течёт, мимо моста; всегда.", ' She said "no",\nthen\tleft. ', "a\u2028b | 12"]
CHAT = [{"role": "user", "content": "Qué?"}, {"role": "assistant", "content": "Nada."}]


def lines(*rows, **options):
    return "".join(json.dumps(row, **options) + "\n" for row in rows)


def table(*rows, **options):
    csv.writer(buffer := io.StringIO(), lineterminator="\n", **options).writerows(rows)
    return buffer.getvalue()


ROWS = [{"id": number, "text": text} for number, text in enumerate(TEXTS)]
CELLS = [("id", "text", "label"), *((number, text, "text") for number, text in enumerate(TEXTS))]
SAME = {
    "escaped.jsonl": lines(*ROWS),
    "raw.ndjson": lines(*ROWS, ensure_ascii=False),
    "GAPS.JSONL": "\n" + lines(ROWS[0], {"text": None}, {"text": " "}) + "\n\n" + lines(*ROWS[1:]).rstrip(),
    "indented.jsonl": lines(*ROWS, indent=2),
    "strings.jsonl": lines(*TEXTS),
    "nulls.jsonl": lines(*({"Text": text, "messages": None} for text in TEXTS)),
    "lines.json": lines(*ROWS),
    "array.json": json.dumps(ROWS, indent=1),
    "commas.csv": table(*CELLS),
    "quoted.csv": table(*CELLS, quoting=csv.QUOTE_ALL),
    "semicolons.csv": "sep=;\n" + table(*CELLS, delimiter=";"),
    "tabs.tsv": table(*CELLS, delimiter="\t"),
    "titled.csv": table(["My texts", "", ""], [], *CELLS[:2], ["", "", ""], CELLS[0], *CELLS[2:]),
    "padded.csv": "id, Text \n" + "".join(f"1, {table([text], quoting=csv.QUOTE_ALL)}" for text in TEXTS),
    "alone.csv": table(["text"], *zip(TEXTS)),
    "alone-unquoted-commas.csv": table(["text"], *zip(TEXTS), delimiter="~"),
    "alone-by-another-name.csv": table(["sentence"], *zip(TEXTS)),
}


@pytest.fixture
def read(tmp_path):
    def read(name, content, column=None, **saving):
        (tmp_path / name).write_text(content, **{"encoding": "utf-8"} | saving)
        return read_calibration(str(tmp_path / name), column)

    return read


@pytest.mark.parametrize("name", SAME)
def test_every_way_of_saving_gives_the_same_texts(read, name):
    assert read(name, SAME[name]) == TEXTS
    assert read(name, SAME[name], encoding="utf-8-sig", newline="\r\n") == TEXTS


@pytest.mark.parametrize("name", ["notes.txt", "script.py", "bare"])
def test_any_other_file_is_one_text(read, name):
    assert read(name, lines(*ROWS)) == [lines(*ROWS)]


def test_chats_are_read_from_either_format(read):
    assert read("a.jsonl", lines({"messages": CHAT, "source": "x"}, {"text": "b"}, CHAT)) == [CHAT, "b", CHAT]
    assert read("one.jsonl", lines(CHAT)) == read("a.csv", table(["messages"], [json.dumps(CHAT)])) == [CHAT]


def test_a_chat_that_was_stored_as_a_string_is_not_taken_for_text(read):
    assert read("a.jsonl", lines({"messages": json.dumps(CHAT)})) == [CHAT]


def test_a_column_can_be_named(read):
    assert read("a.csv", "q,text,answer\n1,2,3\n", "Answer") == read("a.jsonl", '{"answer": "3"}', "answer") == ["3"]


def test_a_cell_may_be_a_whole_book(read):
    assert read("a.csv", table(["id", "text"], [1, book := "word, " * 50_000])) == [book]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "question;answer\nx;y\n", "no column 'text' or 'messages', only 'question', 'answer'.*--column"),
        ("a.csv", "id,kind,body\n1,text,hello\n", "only 'id', 'kind', 'body'"),
        ("a.csv", "It was a dark night.\nIt rained.\n", "only 'It was a dark night.'"),
        ("a.csv", "text,Text\nx,y\n", "'text' and 'Text', so its column is ambiguous"),
        ("a.csv", 'id,text\n1,"x\ny"\n2,one, two\n', "line 4, has 3 cells, and the header has 2"),
        ("a.csv", "id,text\n1,one\ntwo\n", "line 3, has 1 cells"),
        ("a.csv", 'id,text\n1,x\n2,"open\n3,y\n', "line 3, is not CSV"),
        ("a.csv", "messages\n[{'role': 'user'}]\n", "line 2, has messages that are not JSON"),
        ("a.csv", "text\n\n", "has no text"),
        ("a.csv", "", "has no text"),
        ("a.jsonl", '{"text": "x"}\n\n{"prompt": "y"}', "line 3, has no column .* only 'prompt'.*--column"),
        ("a.jsonl", lines({"text": "x", "messages": CHAT}), "line 1, has 'text' and 'messages'"),
        ("a.jsonl", '{"text": "x"}\n{"text": "y', "line 2, column 10, is not JSON"),
        ("a.jsonl", '{"text": 5}', "line 1, must be a text or a list of messages"),
        ("a.jsonl", '{"text": "\\ud83d"}', "line 1, has half of a character"),
        ("a.jsonl", '{"messages": [{"from": "human"}]}', "line 1, has a message without a role and content"),
        ("a.jsonl", lines([{"role": "user", "content": [{"type": "image"}]}]), "line 1, .* not text alone"),
        ("a.jsonl", "[" * 100_000, "nested too deeply"),
        ("a.json", '[{"text": "x"}, {}]', "item 2, has no column"),
        ("a.parquet", "PAR1", "is not read.*export"),
        ("a.txt", "w\0005\0", "not UTF-8"),
    ],
    ids=lambda value: value[:24],
)  # fmt: skip
def test_what_cannot_be_read_is_named_with_its_place(read, name, content, message):
    with pytest.raises(ValueError, match=f"{name}.*{message}"):
        read(name, content)


def test_a_long_file_is_parsed_no_further_than_is_needed(read, tmp_path, monkeypatch):
    with pytest.raises(ValueError, match="a.jsonl has too much text"):
        read("a.jsonl", lines({"text": "w" * (MOST_CHARACTERS // 2)}) * 3 + "broken")
    monkeypatch.setattr(files, "_MOST_READ", 40)
    with pytest.raises(ValueError, match="too long"):
        read("b.jsonl", lines({"text": "first"}) * 9)
    assert next(read_documents(str(tmp_path / "b.jsonl"))) == "first"
