"""LMDBSamples on each convention, as its own writers lay it out."""

import gzip
import io
import json
import pickle
import random
import struct
import zlib

import msgpack
import numpy as np
import pytest
from numpy.testing import assert_equal
from PIL import Image

import shmrt
from shmrt import DatasetLayoutError, LMDBSamples
from tests.datasets.databases import make, read_with_cursor
from tests.support.processes import in_child

PIXELS = np.arange(4 * 5 * 3, dtype=np.uint8).reshape(4, 5, 3)


def image_file(pixels=PIXELS, format="PNG", **options):
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, format, **options)
    return file.getvalue()


def npy_file(array, **options):
    file = io.BytesIO()
    np.lib.format.write_array(file, array, **options)
    return file.getvalue()


def counted(values, first=0, key=b"%d"):
    return {key % number: value for number, value in enumerate(values, first)}


def assert_samples(samples, expected):
    assert len(samples) == len(expected)
    assert_equal(list(samples), expected)
    assert_equal([samples[position] for position in range(-len(expected), 0)], expected)
    assert_equal(samples.__getitems__(np.arange(len(expected))[::-1]), expected[::-1])
    for read in (samples.__getitem__, lambda position: samples.read_batch([position])):
        for outside in (len(expected), -len(expected) - 1):
            with pytest.raises(shmrt.OutOfRangeError):
                read(outside)


def test_caffe(tmp_path):
    sizes, minus_one = b"\x08\x03\x10\x04\x18\x05", b"\x28" + b"\xff" * 9 + b"\x01"
    floats, png = np.arange(60, dtype="<f4"), image_file()
    datums = [
        sizes + b"\x22\x3c" + PIXELS.tobytes() + b"\x28\x07",
        sizes + b"\x22\x3c" + PIXELS.tobytes() + minus_one + b"\x38\x00" + b"\x4a\x03new",
        sizes + b"\x28\x02" + b"".join(b"\x35" + value.tobytes() for value in floats),
        sizes + b"\x32\xf0\x01" + floats.tobytes(),
        b"\x22" + bytes([len(png)]) + png + b"\x28\x03\x38\x01",
    ]
    samples = LMDBSamples(make(tmp_path / "db", counted(datums, key=b"%08d_cat.png")))
    planes, float_planes = PIXELS.reshape(3, 4, 5), floats.reshape(3, 4, 5)
    assert samples.layout == "caffe"
    assert_samples(samples, [(planes, 7), (planes, -1), (float_planes, 2), (float_planes, 0), (PIXELS, 3)])
    assert [pixels.dtype.name for pixels, _ in samples[1:3]] == ["uint8", "float32"]
    assert list(LMDBSamples(tmp_path / "db", decode="raw")) == datums


def scene_text(labels, images=True):
    records = counted([label.encode() for label in labels if label is not None], 1, b"label-%09d")
    records |= counted([image_file(PIXELS + n) for n in range(len(labels))] * images, 1, b"image-%09d")
    return records | {b"num-samples": b"%d" % len(labels)}


def test_scene_text(tmp_path):
    labels = ["123", "[1]", "café", ""]
    path = make(tmp_path / "db", scene_text(labels) | {b"imagepath-000000001": b"a.png"})
    samples = LMDBSamples(path)
    assert (samples.layout, samples.decode, samples.key(1)) == ("scene_text", ("image",), b"image-000000002")
    assert samples.metadata() == {b"num-samples": b"4"}
    assert_samples(samples, [(PIXELS + n, label) for n, label in enumerate(labels)])
    assert LMDBSamples(path, decode="raw")[0] == (image_file(), b"123")
    assert LMDBSamples(path, decode=len)[0] == (len(image_file()), "123")


def test_scene_text_with_parts_missing(tmp_path):
    assert_samples(LMDBSamples(make(tmp_path / "some", scene_text(["a", None]))), [(PIXELS, "a"), (PIXELS + 1, None)])
    assert_samples(LMDBSamples(make(tmp_path / "none", scene_text([None]))), [(PIXELS, None)])
    labels_only = make(tmp_path / "labels", scene_text(['{"text": "a"}'], images=False))
    assert_samples(LMDBSamples(labels_only), [(None, {"text": "a"})])
    assert_samples(LMDBSamples(labels_only, decode="text"), [(None, '{"text": "a"}')])
    assert_samples(LMDBSamples(make(tmp_path / "empty", scene_text([]))), [])


@pytest.mark.parametrize("count", [12, 50])
@pytest.mark.parametrize(
    "metadata",
    [
        lambda count: {},
        lambda count: {b"length": pickle.dumps(count)},
        lambda count: {b"length": b"%d" % count},
        lambda count: {b"__keys__": b"\x90", b"__len__": msgpack.packb(count)},
        lambda count: {b"__metadata__": msgpack.packb({"nframes": count})},
    ],
)
def test_numbered_keys_come_in_numeric_order_without_metadata(tmp_path, count, metadata):
    records = counted(msgpack.packb([number]) for number in range(count)) | metadata(count)
    paths = [make(tmp_path / name, records, subdir=False) for name in ("a.lmdb", "b.lmdb")]
    samples = LMDBSamples(paths)
    assert (samples.layout, samples.metadata()) == ("numbered", metadata(count))
    assert_samples(samples, [[number] for number in range(count)] * 2)
    assert in_child(list, samples) == list(pickle.loads(pickle.dumps(samples))) == list(samples)


def test_byte_order_and_prefixes_on_request(tmp_path):
    assert list(LMDBSamples(make(tmp_path / "a", counted(b"%d" % n for n in range(12))), "plain", int))[:4] == [
        0,
        1,
        10,
        11,
    ]
    path = make(tmp_path / "b", counted((b"%d" % n for n in range(12)), key=b"row_%d"))
    assert list(LMDBSamples(path, decode=int, prefix="row_")) == list(range(12))
    with pytest.raises(DatasetLayoutError, match=r"the first is b'row_0'.*prefix="):
        LMDBSamples(path, "numbered")


def test_ase(tmp_path):
    def packed(item):
        return zlib.compress(json.dumps(item).encode())

    rows = {n: {"energy": n, "cell": {"__ndarray__": [[1, 2], "complex128", [n, 1, 2, 3]]}} for n in (1, 2, 3, 10)}
    records = {b"%d" % number: packed(row) for number, row in rows.items()}
    records |= {b"nextid": packed(11), b"deleted_ids": packed([2, 4, 5, 6, 7, 8, 9]), b"metadata": packed({})}
    samples = LMDBSamples(make(tmp_path / "db.aselmdb", records, subdir=False))
    assert samples.decode == ("zlib", "json")
    assert_samples(samples, [{"energy": n, "cell": np.array([[n + 1j, 2 + 3j]])} for n in (1, 3, 10)])


def test_images_in_one_or_several_sizes(tmp_path):
    small, large = counted([b"a", b"b"], key=b"128-%05d"), counted([b"A", b"B"], key=b"256-%05d")
    assert_samples(LMDBSamples(make(tmp_path / "one", small | {b"length": b"2"})), [b"a", b"b"])
    path = make(tmp_path / "two", small | large | {b"length": b"2"})
    with pytest.raises(DatasetLayoutError, match=r"several sizes.*prefix=b'128-'"):
        LMDBSamples(path)
    assert_samples(LMDBSamples(path, prefix="256-"), [b"A", b"B"])


def test_words_that_are_metadata_elsewhere_are_samples_among_plain_keys(tmp_path):
    words = [b"1984", b"cat", b"length", b"metadata", b"zebra"]
    samples = LMDBSamples(make(tmp_path / "db", {word: word for word in words} | {b"__len__": pickle.dumps(5)}))
    assert samples.layout == "plain"
    assert_samples(samples, words)


@pytest.mark.parametrize(
    ("records", "cause", "remedy", "expected"),
    [
        (counted([b"a", b"b"]) | {b"info": b"c"}, "but not .b'info'.*layout='numbered'", {"layout": "numbered"}, 2),
        (counted([b"a", b"b"]) | {b"info": b"c"}, "layout='plain'", {"layout": "plain"}, 3),
        (counted([b"a", b"b"]) | {b"info": b"c"}, "metadata", {"metadata": "info"}, 2),
        ({b"a": b"", b"z": b"", b"length": b"2"}, r"metadata=\['length'\]", {"metadata": ["length"]}, 2),
        (counted([b"a"]) | {b"length": b"3"}, "declares 3 samples but holds 1.*numbered", {"layout": "numbered"}, 1),
        (counted([image_file(), image_file(), b"{}"]), "several formats.*decode=", {"decode": "raw"}, 3),
        (counted([b"a"]) | {b"__keys__": bytes(16) + b"\xff" * 4}, "pyarrow.serialize", {"decode": "raw"}, 1),
    ],
)
def test_what_is_ambiguous_names_the_argument_that_settles_it(tmp_path, records, cause, remedy, expected):
    path = make(tmp_path / "db", records)
    with pytest.raises(DatasetLayoutError, match=f"db/data.mdb.*{cause}"):
        LMDBSamples(path)
    assert len(list(LMDBSamples(path, **remedy))) == expected


def test_files_of_different_layouts(tmp_path):
    paths = [make(tmp_path / "a", counted([b"a"])), make(tmp_path / "b", scene_text(["b"]))]
    with pytest.raises(DatasetLayoutError, match=r"files differ.*layout="):
        LMDBSamples(paths)


class Tripwire:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "wb")


@pytest.mark.parametrize(("wrap", "steps"), [(bytes, "pickle"), (gzip.compress, ("zlib", "pickle"))])
def test_nothing_is_unpickled_unless_asked(tmp_path, wrap, steps):
    wire = pickle.dumps(Tripwire(tmp_path / "tripped"))
    path = make(tmp_path / "db", counted([wrap(wire)]) | {b"length": wire, b"__keys__": wire})
    with pytest.raises(DatasetLayoutError, match="pickles") as refusal:
        LMDBSamples(path)
    assert f"decode={steps!r}" in str(refusal.value)
    assert not (tmp_path / "tripped").exists()
    LMDBSamples(path, decode=steps)[0].close()
    assert (tmp_path / "tripped").exists()


def test_pickles_inside_other_formats_are_refused(tmp_path):
    wire = Tripwire(tmp_path / "tripped")
    objects = {b"nd": True, b"type": [["", "|O"]], b"kind": b"O", b"shape": [1], b"data": pickle.dumps(wire)}
    for name, value in {"msgpack": msgpack.packb(objects), "npy": npy_file(np.array([wire]))}.items():
        with pytest.raises(shmrt.CorruptDataError, match=f"cannot decode the record b'0' .* as {name}"):
            LMDBSamples(make(tmp_path / name, counted([value])))[0]
    assert not (tmp_path / "tripped").exists()


FLOATS = np.array([[1.5, -2], [3, 4]], np.float32)
NESTED = np.array([(1, [2, 3])], [("a", "<i2"), ("b", "<f4", (2,))])
ND = {b"nd": True, b"type": "<f4", b"kind": b"", b"shape": [2, 2], b"data": FLOATS.tobytes()}
GREY = PIXELS[..., :1].repeat(3, axis=2)


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (b"just words", b"just words"),
        (b"[not json", b"[not json"),
        (b'\xef\xbb\xbf {"caf\xc3\xa9": [1]}', {"café": [1]}),
        (msgpack.packb({1: "one", "data": b"\xff"}), {1: "one", "data": b"\xff"}),
        (msgpack.packb([ND, 5]), [FLOATS, 5]),
        (msgpack.packb([ND, b"\xff\xd8", "text"], use_bin_type=False), [FLOATS, b"\xff\xd8", "text"]),
        (msgpack.packb({b"nd": False, b"type": "<i2", b"data": b"\7\0"}), np.int16(7)),
        (msgpack.packb({b"complex": True, b"data": "(1+2j)"}), 1 + 2j),
        (msgpack.packb(ND | {b"type": NESTED.dtype.descr, b"shape": [1], b"data": NESTED.tobytes()}), NESTED),
        (msgpack.packb({"type": "float32", "shape": [2, 2], "data": FLOATS.tobytes()}), FLOATS),
        (msgpack.packb({"type": "box", "shape": [2], "data": b"ab"}), {"type": "box", "shape": [2], "data": b"ab"}),
        (npy_file(FLOATS), FLOATS),
        (npy_file(PIXELS.T), PIXELS.T),
        (npy_file(np.array(3.5)), np.array(3.5)),
        (npy_file(np.empty((0, 2))), np.empty((0, 2))),
        (npy_file(NESTED, version=(3, 0)), NESTED),
        (zlib.compress(b"squeezed"), b"squeezed"),
        (gzip.compress(npy_file(FLOATS)), FLOATS),
        (image_file(format="BMP"), PIXELS),
        (image_file(format="TIFF"), PIXELS),
        (image_file(format="WEBP", lossless=True), PIXELS),
        (image_file(np.full((8, 8), 128, np.uint8), "JPEG"), np.full((8, 8, 3), 128, np.uint8)),
        (image_file(PIXELS[..., 0]), GREY),
        (image_file(PIXELS[..., 0].astype(np.uint16) * 257), GREY),
        (image_file(np.dstack([PIXELS, PIXELS[..., 0]])), PIXELS),
    ],
    ids=lambda value: "",
)
def test_decoders_are_chosen_by_the_bytes(tmp_path, value, expected):
    [sample] = LMDBSamples(make(tmp_path / "db", {b"key": value}))
    assert_equal(sample, expected)
    assert type(sample) is type(expected)
    if isinstance(expected, np.ndarray):
        assert (sample.dtype, sample.shape, sample.flags.writeable) == (expected.dtype, expected.shape, True)


@pytest.mark.parametrize("size", [1, 2, 4, 8, 128])
def test_plain_numbers_and_noise_stay_raw(tmp_path, size):
    for seed in range(20):
        values = [random.Random(seed * 100 + number).randbytes(size) for number in range(30)]
        assert list(LMDBSamples(make(tmp_path / str(seed), counted(values)))) == values


def test_a_bad_value_is_named(tmp_path):
    huge = npy_file(np.zeros(1)).replace(b"(1,), }" + b" " * 12, b"(9999999999999,), }")
    values = {"text": b"\xff", "json": b"[" * 100_000, "msgpack": b"\xdd\xff\xff\xff\xff", "npy": huge}
    values |= {"zlib": zlib.compress(bytes(99))[:-3], "image": image_file()[:50], "datum": struct.pack("q", -1)}
    for name, value in values.items():
        samples = LMDBSamples(make(tmp_path / name, {b"bad": value}), decode=name)
        for read in (list, lambda samples: samples[0]):
            with pytest.raises(shmrt.CorruptDataError, match=f"b'bad' of .*{name}/data.mdb' as {name}"):
                read(samples)


def test_a_function_keeps_its_own_errors(tmp_path):
    samples = LMDBSamples(make(tmp_path / "db", counted([b"1", b"0"])), decode=["text", lambda text: 1 / int(text)])
    assert samples[0] == 1
    with pytest.raises(ZeroDivisionError, match="while decoding the record b'1'"):
        samples[:]


def test_bad_arguments(tmp_path):
    path = make(tmp_path / "db", counted([b"a"]))
    for arguments in ({"layout": "Caffe"}, {"decode": "yaml"}, {"decode": []}, {"decode": None}, {"metadata": 3}):
        with pytest.raises(shmrt.InvalidArgumentError, match=next(iter(arguments))):
            LMDBSamples(path, **arguments)


def test_refresh_follows_new_samples(tmp_path):
    with LMDBSamples(make(tmp_path / "db", counted([b"[0]"]))) as samples:
        make(tmp_path / "db", counted(b"[%d]" % number for number in range(11)))
        assert list(samples) == [[0]]
        samples.refresh()
        assert list(samples) == [[number] for number in range(11)]


def test_real_databases(shared_data):
    found = {folder.name: LMDBSamples(folder) for folder in (shared_data / "lmdb").iterdir()}
    assert list(found["tensorflow_io"]) == [bytes([letter]) for letter in b"abcdefghij"]
    images, labels = zip(*found["mmocr_imgs.lmdb"], strict=True)
    assert (len(images), labels[-1], {image.shape[2] for image in images}) == (10, "DAVIDSON", {3})
    assert [(image, label["text"]) for image, label in found["mmocr_label.lmdb"]] == [(None, text) for text in labels]
    assert [image.shape for image in found["basicsr_lq.lmdb"]] == [(120, 123, 3), (90, 60, 3)]
    assert [frame["coords"].shape for frame in found["deepmd_water.lmdb"]] == [(192, 3)] * 20
    stored = [value for _, value in read_with_cursor(shared_data / "lmdb" / "caffe_frames")]
    for (pixels, label), value in zip(found["caffe_frames"], stored, strict=True):
        assert (pixels.shape, pixels.tobytes(), label) == ((3, 84, 84), value[10:-4], value[-3])


def test_a_number_too_long_to_sort_by_is_not_left_out(tmp_path):
    shmrt.write_lmdb(tmp_path, {"5": "a", str(2**63): "b", str(2**63) + "x": "no number"})
    with pytest.raises(shmrt.DatasetLayoutError, match=f"{2**63}.*18 digits"):
        LMDBSamples(tmp_path, "numbered")
    assert LMDBSamples(tmp_path, "numbered", metadata=[str(2**63)])[:] == [b"a"]
