import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import shmrt
from shmrt.cli import loading, tables
from tests.cli.command import attempt, failure, on_terminal, run, run_json

TOKENS = ["[PAD]", "the", "café", "-1", "\u2028", "new york", "\x85", "PAR1"]


@pytest.fixture
def load(tmp_path, container):
    """Loads bytes or Arrow columns into the table "t", in this process, and returns the command's result."""

    def load(contents, key=None, value=None, encoding="utf-8"):
        file = tmp_path / "entrées"
        file.write_bytes(contents) if isinstance(contents, bytes) else pq.write_table(pa.table(contents), file)
        return loading.load("t", container, file, key=key, value=value, encoding=encoding)

    return load


def contents(container, name="t"):
    with shmrt.attach(name, container) as table:
        return {key: np.asarray(value, object).tolist() for key, value in table.items()}


def test_load_get_save_and_load_again(tmp_path, container):
    where = ("--container", container)
    assert "8 entries" in run("load", "t", "/dev/stdin", *where, input="\n".join(TOKENS))
    assert run("get", "t", "café", *where) == "2\n"
    assert run("get", "t", "-1", *where) == "3\n"
    assert "has no key 'dog'" in failure("get", "t", "dog", *where)
    assert run_json("save", "t", tmp_path / "saved", *where)["entries"] == 8
    assert not run_json("load", "copy", tmp_path / "saved", *where)["replaced"]
    with shmrt.attach("copy", container) as copy:
        copy["later"] = 9
        assert run_json("load", "copy", tmp_path / "saved", *where)["replaced"]
        assert list(map(copy.get, [*TOKENS, "later"])) == [*range(8), None]
        assert copy.assign_ids(["new"]).tolist() == [8]


@pytest.mark.parametrize(
    ("start", "separator", "end", "encoding"),
    [
        ("", "\n", "", "utf-8"),
        ("", "\r\n", "\r\n", "utf-8"),
        ("", "\r", "\r", "utf-8"),
        ("\ufeff", "\r\n", "\r\n\r\n\r\n", "utf-8"),
        ("", "\r\n", "\r\n", "utf-16"),
    ],
)
def test_vocabularies_as_users_save_them(load, container, start, separator, end, encoding):
    assert load((start + separator.join(TOKENS) + end).encode(encoding), encoding=encoding)["warnings"] == []
    assert contents(container) == {token: number for number, token in enumerate(TOKENS)}


def test_odd_lines_are_kept_and_pointed_out(load, container):
    empty, padded = load(b"a\n\nb \n")["warnings"]
    assert "Line 2" in empty and "line 3" in padded
    assert contents(container) == {"a": 0, "": 1, "b ": 2}


@pytest.mark.parametrize(
    ("bad", "options", "message"),
    [
        (b"a\nb\r\nc\nb\n", {}, "line 4: the token 'b' repeats line 2"),
        ("a\r\nb\r\ncafé".encode("cp1252"), {}, "line 3: byte 0xe9 is not valid utf-8.*--encoding"),
        ("a\nb".encode("utf-16"), {}, "line 1: byte 0xff"),
        ("a\nb".encode("utf-16-le"), {}, "line 1: a NUL"),
        (b"\n", {}, "is empty"),
        (b"a", {"encoding": "hex"}, "not the name of a text encoding"),
        (b"a", {"key": "id"}, "no Parquet file"),
        (b"PK\x03\x04 cut short", {}, "not a saved table"),
        (b"PAR1\x15 cut short", {}, "cannot be read as Parquet"),
        ({"k": ["a", "b", "a"], "v": [1, 2, 3]}, {}, "row 3: the key 'a' repeats row 1"),
        ({"k": [5, -1, 7, -1, 5], "v": [0] * 5}, {}, "row 4: the key -1 repeats row 2"),
        ({"k": [[1, 2], [1, 2]], "v": [1, 2]}, {}, "row 2: the key .1, 2. repeats row 1"),
        ({"k": ["a", "b"], "v": [1, None]}, {}, "column 'v', row 2: the value is null"),
        ({"k": [0.5], "v": [1]}, {}, "column 'k' holds double"),
        ({"k": ["a"], "v": [["b"]]}, {}, "column 'v' holds list"),
        ({"k": ["a"], "v": [1], "w": [2]}, {}, "--key and --value"),
        ({"k": ["a"], "v": [1]}, {"key": "id"}, "no single column 'id'"),
        ({"k": [1], "v": [1]}, {}, "does not fit.*shmrt rm"),
    ],
)
def test_a_bad_file_changes_nothing(load, container, bad, options, message):
    load(b"old")
    with pytest.raises(shmrt.ShmrtError, match=message):
        load(bad, **options)
    assert contents(container) == {"old": 0}


@pytest.mark.parametrize(
    ("keys", "values"),
    [
        (pa.array([0, 2**64 - 1], pa.uint64()), pa.array(["é", ""])),
        (pa.array(["a", "b"]).dictionary_encode(), pa.array([0.5, 1.5], pa.float32())),
        (pa.array([b"\0", b"\xff"]), pa.array([True, False])),
        (pa.array(["a", "b"], pa.large_string()), pa.array([[1.0, 2.0], [3.0, 4.0]])),
        (pa.array([1, 2], pa.int8()), pa.array([[1, 2, 3], [4, 5, 6]], pa.list_(pa.int16(), 3))),
        (pa.array([], pa.int64()), pa.array([], pa.float64())),
    ],
)
def test_parquet_columns(load, container, keys, values):
    expected = dict(zip(keys.to_pylist(), values.to_pylist(), strict=True))
    load({"k": keys, "v": values, "__index_level_0__": values})
    assert contents(container) == expected
    assert load({"other": keys, "v": values, "k": keys}, key="k", value="v")["replaced"]
    assert contents(container) == expected


def test_a_pandas_index_is_the_key(tmp_path, container):
    table = pa.table({"id": [7], "sku": ["a"]}, metadata={"pandas": '{"index_columns": ["sku"]}'})
    pq.write_table(table, tmp_path / "file")
    run("load", "t", tmp_path / "file", "--container", container)
    assert contents(container) == {"a": 7}


def test_save_does_not_overwrite_the_vocabulary(tmp_path, container):
    (file := tmp_path / "words.txt").write_text("a")
    run("load", "t", file, "--container", container)
    assert "no saved table" in failure("save", "t", file, "--container", container)
    assert file.read_text() == "a"


def test_a_key_that_repeats_in_another_row_group(tmp_path, container):
    pq.write_table(pa.table({"k": list("abcdea"), "v": range(6)}), tmp_path / "file", row_group_size=2)
    assert "row 6: the key 'a' repeats row 1" in failure("load", "t", tmp_path / "file", "--container", container)


def test_parquet_without_pyarrow_names_the_extra(load, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(shmrt.MissingExtraError, match="arrow"):
        load(b"PAR1\x15")


@pytest.mark.parametrize(
    ("schema", "stored", "typed", "printed"),
    [
        ({"key_dtype": "int64", "value_dtype": "float32"}, {-5: 0.1}, "-5", "0.1"),
        (
            {"key_dtype": "uint64", "value_dtype": "int8", "value_shape": (2,)},
            {2**64 - 1: [1, 2]},
            f"{2**64 - 1}",
            "[1, 2]",
        ),
        ({"key_dtype": "int32", "key_shape": (2,), "value_dtype": bool}, {(1, 2): True}, "1,2", "true"),
        ({"key_dtype": bytes, "value_dtype": str}, {"é".encode(): "two\nlines \x1b[1m"}, "é", "two\nlines \x1b[1m"),
        ({"key_dtype": str, "value_dtype": object}, {"007": {"a": [1, None]}}, "007", '{"a": [1, null]}'),
    ],
)
def test_get_prints_just_the_value(container, capfd, schema, stored, typed, printed):
    with shmrt.DenseHashTable(**schema, data=stored, shared_name="t", container=container):
        tables.show_value(tables.get("t", container, typed))
    assert capfd.readouterr().out == printed + "\n"


def test_get_on_a_terminal_and_as_json(container):
    with shmrt.DenseHashTable(str, object, data={"a": "\x1b[2J", "b": [np.inf]}, shared_name="t", container=container):
        with on_terminal("get", "t", "a", "--container", container) as terminal:
            assert terminal.wait_for() == "\\x1b[2J\r\n"
        assert run_json("get", "t", "b", "--container", container) == ["inf"]


def test_get_imports_only_what_it_needs(load, container, monkeypatch):
    load(b"a")
    monkeypatch.setenv("PYTHONPROFILEIMPORTTIME", "1")
    done = attempt("get", "t", "a", "--container", container)
    assert done.stdout == "0\n"
    assert not [name for name in ("rich", "pyarrow", "lmdb", "shmrt.loader") if f" {name}" in done.stderr]


def test_errors_are_one_line(tmp_path, container):
    where = ("--container", container)
    with (
        shmrt.DenseHashTable("int8", "int8", shared_name="t", container=container),
        shmrt.SharedTensor((1,), "int8", shared_name="tensor", container=container),
    ):
        assert "the keys are int8" in failure("get", "t", "300", *where)
        assert "not a table" in failure("get", "tensor", "0", *where)
        assert "no resource is named" in failure("save", "missing", tmp_path / "file", *where)
        assert "does not exist" in failure("save", "t", tmp_path / "no" / "file", *where)
        assert "No such file" in failure("load", "t", tmp_path / "missing", *where)
        assert "cannot be empty" in failure("load", "t", "", *where, status=2)
    assert not list(tmp_path.iterdir())
