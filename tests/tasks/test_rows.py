import csv
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pydantic import BaseModel

from agents.errors import UserError
from tasks.rows import MAX_FILE_BYTES, read_rows, read_toml


class Row(BaseModel):
    id: str
    label: bool
    tags: list[str] = []
    group: str | None = None


ROWS = [{"id": "007", "label": True, "tags": ["x"]}, {"id": "é\u2028,;b", "label": False, "tags": []}]
LINES = [json.dumps(row, ensure_ascii=False) for row in ROWS]


def write(tmp_path, name, content):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return tmp_path / name


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.json", json.dumps(ROWS, indent=2)),
        ("a.json", "\n".join(LINES)),
        ("a.JSONL", "\ufeff" + "\r\n\r\n".join(LINES) + "\r\n"),
        ("a.jsonl", "\r".join(LINES)),
        ("a.csv", 'sep=,\nlabel, id, tags\n1, 007, "[""x""]"\n0, "é\u2028,;b", []\n'),
        ("a.txt", json.dumps(ROWS)),
        ("a.csv", 'id,label,tags,group\n007,1,"[""x""]",\n"é\u2028,;b",0,,\n'),
        ("a.csv", '\ufeff;;\r\nID; Label ;Tags;\r\n;;\r\n007;TRUE;"[""x""]";\r\n"é\u2028,;b";false\r\n'),
        ("a.tsv", 'id\tlabel\ttags\n007\ttrue\t["x"]\né\u2028,;b\tFALSE\t[]\n'),
    ],
)
def test_every_way_of_saving_gives_the_same_rows(tmp_path, name, text):
    assert read_rows(write(tmp_path, name, text), Row) == [Row(**row) for row in ROWS]


def test_parquet(tmp_path):
    pq.write_table(pa.Table.from_pylist(ROWS), tmp_path / "rows")
    assert read_rows(tmp_path / "rows", Row) == [Row(**row) for row in ROWS]


def test_a_huge_cell_keeps_every_byte(tmp_path):
    cell = "a line\r\n" * 50_000
    assert read_rows(write(tmp_path, "a.csv", f'id,label\n"{cell}",1\n'), Row)[0].id == cell


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "id,label\na,1\n\nb,maybe\n", "row 4, field 'label'.*maybe"),
        ("a.csv", "id,label\na,1\na,0\n", "row 3: duplicate id 'a', also in row 2"),
        ("a.csv", "id,label\na,1,b\n", "row 2: 3 cells"),
        ("a.csv", 'id,label\n"a,1\nb,0\n', "row 2: not valid CSV"),
        ("a.csv", "id,label,label\na,1,0\n", "given twice"),
        ("a.csv", "id,label,Label\na,1,0\n", "given twice"),
        ("a.csv", "id,label\né,1\n".encode("latin-1"), "line 2: not UTF-8"),
        ("a.csv", "id,label\n", "no rows"),
        ("a.jsonl", '{"id": "a"}', "row 1: field 'label' is missing"),
        ("a.jsonl", LINES[0] + "\n{oops", "row 2: not valid JSON"),
        ("a.jsonl", '{"id": "\\ud83d", "label": 1}', "row 1: not valid JSON"),
        ("a.json", "[1]", "row 1: expected an object"),
        pytest.param("a.json", "[" * 100_000, "recursion limit", id="deep"),
        ("a.parquet", "PAR1 cut short", "not a readable parquet"),
    ],
)
def test_errors_name_file_and_cause(tmp_path, name, content, message):
    with pytest.raises(UserError, match=f"{name}.*{message}"):
        read_rows(write(tmp_path, name, content), Row)


def test_absent_and_oversized_files(tmp_path):
    with pytest.raises(UserError, match="No such file"):
        read_rows(tmp_path / "a.csv", Row)
    with (tmp_path / "a.csv").open("wb") as file:
        file.truncate(MAX_FILE_BYTES + 1)
    with pytest.raises(UserError, match="2 GiB"):
        read_rows(tmp_path / "a.csv", Row)


@pytest.mark.parametrize(
    ("content", "message"),
    [(b"a = " + b"[" * 10**5, "nested too deeply"), (b"#" * 2**21, "limit of 1 MiB"), (b"a = '\xe9'", "not UTF-8")],
    ids=["deep", "large", "latin"],
)
def test_toml_is_read_as_saved_and_within_limits(tmp_path, content, message):
    path = tmp_path / "settings.toml"
    path.write_bytes(b"\xef\xbb\xbf\r\na = 1\r\n")
    assert read_toml(path) == {"a": 1}
    path.write_bytes(content)
    with pytest.raises(UserError, match=message):
        read_toml(path)


def test_nan_is_an_empty_cell(tmp_path):
    [row] = read_rows(write(tmp_path, "a.json", '{"id": "a", "label": true, "group": NaN}'), Row)
    assert row.group is None


@pytest.mark.parametrize("cell", ['say "a"', '"a" b', "a\nb", "def f():\n\treturn 1", "a\tb"])
@pytest.mark.parametrize("columns", [["id", "label"], ["label", "id"]])
def test_a_tsv_from_a_writer_that_quotes_keeps_its_cells(tmp_path, cell, columns):
    with (tmp_path / "a.tsv").open("w", newline="") as file:
        writer = csv.DictWriter(file, columns, delimiter="\t")
        writer.writeheader()
        writer.writerow({"id": cell, "label": 1})
    assert read_rows(tmp_path / "a.tsv", Row) == [Row(id=cell, label=True)]
