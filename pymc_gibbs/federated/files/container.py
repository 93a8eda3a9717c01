"""The file: an uncompressed npz of vectors, with a JSON header and a checksum.

Reading allocates no more than the file's own size, whatever the file declares.
"""

import hashlib
import io
import json
import os
import secrets
import zipfile
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from pymc_gibbs.errors import GibbsError

FORMAT = "pymc_gibbs.federated"
VERSION = 2
MAX_BYTES = 16 * 2**20
MAX_MEMBERS = 32
DIGEST_LENGTH = 64
# The one member that holds 32-bit words. All the others hold float64.
MASKED = "masked"
# How the file of a private key begins.
KEY_FORMAT = "pymc_gibbs.key"

type PathLike = str | os.PathLike[str]


def encode_file(header: dict[str, Any], arrays: dict[str, np.ndarray]) -> bytes:
    """Return the bytes of a file. The same content always gives the same bytes."""
    text = json.dumps({"format": FORMAT, "version": VERSION} | header, allow_nan=False)
    members = {"header": np.array(text.encode("ascii"))}
    members |= {
        name: np.asarray(array, _get_member_dtype(name)).ravel() for name, array in arrays.items()
    }
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, array in members.items():
            with archive.open(zipfile.ZipInfo(f"{name}.npy"), "w") as member:
                np.lib.format.write_array(member, array, version=(1, 0), allow_pickle=False)
        archive.comment = bytes(DIGEST_LENGTH)
    body = buffer.getvalue()[:-DIGEST_LENGTH]
    return body + hashlib.sha256(body).hexdigest().encode()


def is_key_file(path: PathLike) -> bool:
    """Return whether a path is that of a private key."""
    if not (os.path.isfile(path) and os.access(path, os.R_OK)):
        return False
    with open(path, "rb") as file:
        return KEY_FORMAT.encode() in file.read(DIGEST_LENGTH)


def check_not_key(path: PathLike) -> None:
    """Raise if `path` is a private key, which must not be overwritten."""
    if is_key_file(path):
        raise GibbsError(f"{os.fspath(path)!r} is a private key, which is never overwritten.")


def write_atomically(path: PathLike, content: bytes) -> Path:
    """Write a file so that a reader sees all of it or none of it."""
    check_not_key(path)
    path = Path(path)
    temporary_path = path.with_name(f".{secrets.token_hex(8)}.part")
    try:
        with open(temporary_path, "xb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        os.replace(temporary_path, path)
    except OSError as error:
        raise GibbsError(f"Cannot write {str(path)!r}: {error.strerror}.") from error
    finally:
        temporary_path.unlink(missing_ok=True)
    return path


def read_file(path: PathLike) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """Return a file's header and vectors. Raise a `GibbsError` if the file is invalid."""
    name = repr(os.fspath(path))
    try:
        with open(path, "rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise GibbsError(f"Cannot read {name}: {error.strerror}.") from error
    if len(content) > MAX_BYTES:
        raise GibbsError(f"{name} is too large: no message or request exceeds {MAX_BYTES:,} bytes.")
    try:
        header, arrays = _decode_file(content)
    except Exception as error:  # zipfile, json and numpy raise a dozen kinds between them.
        raise GibbsError(
            f"{name} is truncated, altered, or not a pymc_gibbs file ({error}). Ask for it again."
        ) from error
    if header["version"] > VERSION:
        raise GibbsError(
            f"{name} has format version {header['version']}, which is newer than version "
            f"{VERSION}. Upgrade pymc_gibbs."
        )
    for member, array in arrays.items():
        if not np.isfinite(array).all():
            raise GibbsError(f"{name} has non-finite numbers in {member!r}. Ask for it again.")
    if hashlib.sha256(content[:-DIGEST_LENGTH]).hexdigest().encode() != content[-DIGEST_LENGTH:]:
        raise GibbsError(f"{name} was altered or truncated: its checksum fails. Ask for it again.")
    return header, arrays


def _decode_file(content: bytes) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        members = archive.infolist()
        if len(members) > MAX_MEMBERS or sum(m.file_size for m in members) > len(content):
            raise ValueError("its members are too many or too large")
        if any(member.compress_type != zipfile.ZIP_STORED for member in members):
            raise ValueError("it is compressed")
        header = json.loads(_extract_payload(archive.read("header.npy"), "S"))
        if (
            header["format"] != FORMAT
            or type(header["version"]) is not int
            or header["version"] < 1
        ):
            raise ValueError("its header names another format")
        if header["version"] > VERSION:
            return header, {}
        names = [member.filename.removesuffix(".npy") for member in members]
        return header, {
            name: np.frombuffer(
                _extract_payload(archive.read(f"{name}.npy"), _get_member_dtype(name)),
                _get_member_dtype(name),
            )
            for name in names
            if name != "header"
        }


def _get_member_dtype(member: str) -> str:
    return "<u4" if member == MASKED else "<f8"


@lru_cache(maxsize=64)
def _parse_npy_header(npy_header: bytes) -> tuple[tuple[int, ...], bool, np.dtype]:
    """Parse an npy header. It is cached, since the messages of one round repeat headers."""
    stream = io.BytesIO(npy_header)
    np.lib.format.read_magic(stream)
    return np.lib.format.read_array_header_1_0(stream)


def _extract_payload(member: bytes, kind: str) -> bytes:
    """The data of an npy file, which must be of the expected type and of the size it declares."""
    start = 10 + int.from_bytes(member[8:10], "little")
    shape, _, dtype = _parse_npy_header(member[:start])
    data = member[start:]
    if kind not in (dtype.kind, dtype.str) or len(shape) > 1:
        raise ValueError(f"a member is not a vector of {np.dtype(kind)}")
    if len(data) != dtype.itemsize * (shape[0] if shape else 1):
        raise ValueError("a member is not of the size it declares")
    return data
