"""Finds the safetensors file of an input within the data set, and checks its header."""

import hashlib
import os
from collections.abc import Sequence
from pathlib import Path

from fuselab.formats.sol import schema
from fuselab.formats.sol.reading import Broken, is_within

DATA_VARIABLE = "FLASHINFER_TRACE_DIR"  # names a further folder of the data set, as it does for SOL-ExecBench
LFS_POINTER = b"version https://git-lfs"
STORED_TYPES: dict[schema.DType, str] = {
    "float64": "F64",
    "float32": "F32",
    "float16": "F16",
    "bfloat16": "BF16",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e5m2": "F8_E5M2",
    "int64": "I64",
    "int32": "I32",
    "int16": "I16",
    "int8": "I8",
    "bool": "BOOL",
}


def roots_of(definition: Path, problems: Path) -> list[Path]:
    """Lists the folders in which a definition's files may lie."""
    further = os.environ.get(DATA_VARIABLE)
    return [definition.parent, problems, *([Path(further).absolute()] if further else [])]


def find(path: str, roots: Sequence[Path]) -> Path:
    """Returns a file's real path. Leading folders are dropped until it is found, since a root may lie among them."""
    parts = Path(path).parts
    options = (root.joinpath(*parts[start:]) for root in roots for start in range(len(parts)))
    existing = [option for option in options if os.path.isfile(option)]  # noqa: PTH113  (it raises for a long name)
    for option in existing:
        if any(is_within(option, root) for root in roots):
            return option.resolve()
    if existing:
        raise Broken(f"lies outside the data set; set {DATA_VARIABLE} to its folder if it is meant to")
    raise Broken(f"was not found; put it under the folder of problems, or set {DATA_VARIABLE} to its data set")


def require_tensor(file: Path, key: str, dtype: schema.DType, shape: Sequence[int]) -> None:
    """Checks that the file has a tensor of that name, type and shape."""
    import safetensors  # only a few problems need it

    try:
        with file.open("rb") as stream:
            if stream.read(len(LFS_POINTER)) == LFS_POINTER:
                raise Broken("is a Git LFS pointer; fetch it with `git lfs pull`")
        with safetensors.safe_open(file, "numpy") as stored:
            keys = stored.keys()
            if key not in keys:
                raise Broken(f"has no tensor {key}, only {', '.join(keys)}")
            tensor = stored.get_slice(key)
            found = f"{tensor.get_dtype()} {list(tensor.get_shape())}"
    except (OSError, safetensors.SafetensorError) as error:
        raise Broken(f"cannot be read: {error}") from None
    wanted = f"{STORED_TYPES.get(dtype)} {list(shape)}"
    if found != wanted:
        raise Broken(f"has {key} as {found}, where the definition has {wanted}")


def checksum_of(file: Path) -> str:
    """The SHA-256 of a file."""
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()
