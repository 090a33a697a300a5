import os
import pickle
from pathlib import Path

import pytest

import shmrt
from shmrt.cli import inspection
from shmrt.cli.output import as_json
from shmrt.ray import saves
from tests.cli.command import failure, run, run_json

SNAPSHOTS = Path(__file__).parents[1] / "snapshot" / "from_tensorflow"


def test_lmdb(tmp_path):
    shmrt.write_lmdb(tmp_path, {b"\x1b[2J[red]": b"x" * 5000, b"\xff": b"", b"b": b"abc"})
    facts = run_json("inspect", tmp_path, "--samples", 2)
    assert (facts["format"], facts["records"], facts["value_bytes"], facts["layout"]) == ("LMDB", 3, 5003, "plain")
    assert [(sample["key"], sample["value_bytes"]) for sample in facts["samples"]] == [("\x1b[2J[red]", 5000), ("b", 3)]
    shown = run("inspect", tmp_path)
    assert r"\x1b[2J[red]" in shown and "\x1b" not in shown and len(shown) < 1000


def test_pickles_are_not_loaded(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "sprung"),)

    shmrt.write_lmdb(tmp_path / "db", [pickle.dumps(Trap())])
    assert "pickles" in run_json("inspect", tmp_path / "db")["note"]
    assert not (tmp_path / "sprung").exists()


def test_snapshot(tmp_path):
    shmrt.snapshot.write(tmp_path, [{"label": number, "name": b"\x07"} for number in range(5)])
    facts = run_json("inspect", tmp_path)
    assert (facts["format"], facts["elements"]) == ("snapshot", 5)
    assert facts["samples"][2]["preview"] == r"{label: 2, name: b'\x07'}"


def test_every_snapshot_from_tensorflow(capsys):
    for folder in SNAPSHOTS.iterdir():
        facts = inspection.describe(folder, None, 2)
        inspection.show(facts)
        assert len(facts["samples"]) == min(facts["elements"], 2)
        assert "snapshot" in capsys.readouterr().out and as_json(facts)


def test_databases_that_other_programs_wrote(shared_data):
    facts = inspection.describe(shared_data / "lmdb" / "mmocr_imgs.lmdb", None, 1)
    assert (facts["records"], facts["sample_count"], facts["layout"]) == (21, 10, "scene_text")


@pytest.mark.parametrize("file", sorted(SNAPSHOTS.parents[1].glob("table/saved/*.npz")), ids=lambda file: file.stem)
def test_saved_tables(file, capsys):
    facts = inspection.describe(file, None, 2)
    inspection.show(facts)
    assert "saved table" in capsys.readouterr().out and as_json(facts)
    with shmrt.DenseHashTable.load(file) as table:
        assert (facts["entries"], len(facts["samples"])) == (len(table), min(len(table), 2))
        assert all(sample["key"] in table for sample in facts["samples"])


def test_a_sharded_tables_folder(tmp_path):
    def write_files(files):
        for number, file in enumerate(files):
            with shmrt.DenseHashTable(str, "int32", default_value=-1, data={f"key {number}": number}) as table:
                table.save(file)
        return 2

    saves.write(str(tmp_path), 2, write_files)
    facts = run_json("inspect", tmp_path)
    assert [facts[name] for name in ("shards", "entries", "values", "default_value")] == [2, 2, "int32", "-1"]
    assert facts["samples"] == [{"key": "key 0", "preview": "0"}, {"key": "key 1", "preview": "1"}]
    assert "is a saved table" in failure("inspect", tmp_path, "--db", "x")


def test_neither(tmp_path):
    (tmp_path / "file").write_text("hello")
    assert "not an LMDB" in failure("inspect", tmp_path / "file")
    assert "does not exist" in failure("inspect", tmp_path / "missing")
    assert "no data.mdb" in failure("inspect", tmp_path)
