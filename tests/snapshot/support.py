"""Elements as plain data, in the form of the `expected.json` that lies beside each dataset in from_tensorflow/.

Those datasets hold made-up values, and were written and read back by TensorFlow 2.22.
"""

import hashlib
import json
from pathlib import Path

import numpy as np

from shmrt import RaggedTensor, SparseTensor

DATASETS = Path(__file__).parent / "from_tensorflow"


def expectations(name):
    def without_readable_values(fields):
        return {key: value for key, value in fields.items() if key != "values" or fields.get("type") != "tensor"}

    return json.loads((DATASETS / name / "expected.json").read_text(), object_hook=without_readable_values)


def plain(value):
    if value is None:
        return None
    if isinstance(value, dict):
        return {"type": "dict", "items": {key: plain(item) for key, item in value.items()}}
    if hasattr(value, "_fields"):
        names = {"name": type(value).__name__, "fields": list(value._fields)}
        return {"type": "namedtuple", **names, "items": [plain(item) for item in value]}
    if isinstance(value, tuple):
        return {"type": "tuple", "items": [plain(item) for item in value]}
    if isinstance(value, SparseTensor) or hasattr(value, "dense_shape"):
        return {"type": "sparse"} | {part: plain(getattr(value, part)) for part in ("indices", "values", "dense_shape")}
    if isinstance(value, RaggedTensor) or hasattr(value, "flat_values"):
        splits = [plain(splits) for splits in value.nested_row_splits]
        return {"type": "ragged", "row_splits": splits, "flat_values": plain(value.flat_values)}
    value = value.numpy() if hasattr(value, "numpy") else value
    array = np.array(value, object) if isinstance(value, bytes) else np.asarray(value)
    described = {"type": "tensor", "dtype": array.dtype.name, "shape": list(array.shape)}
    if array.dtype == object:
        return described | {"dtype": "string", "strings_hex": [item.hex() for item in array.flat]}
    data = array.tobytes()
    return described | ({"sha256": hashlib.sha256(data).hexdigest()} if len(data) > 4096 else {"hex": data.hex()})


def plain_list(elements):
    return [plain(element) for element in elements]
