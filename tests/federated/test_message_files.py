import io
import json
import os
import zipfile
from pathlib import Path

import numpy as np
import pytest

import pymc_gibbs as pg
from pymc_gibbs.federated import load
from pymc_gibbs.federated.files import container
from tests.federated.federation import aggregate

STORED = Path(__file__).parent / "version_1" / "poisson.npz"


def write_edited_message(tmp_path, header=None, **arrays):
    """Write the stored message with `header` and `arrays` overridden, and a valid checksum."""
    old_header, old_arrays = container.read_file(STORED)
    path = tmp_path / "edited.npz"
    path.write_bytes(container.encode_file(old_header | (header or {}), old_arrays | arrays))
    return path


def test_a_version_1_file_keeps_its_meaning():
    """The file summarizes y ~ Poisson(exp(a + b x)) on these rows, with random features."""
    x, y = np.linspace(-1, 1, 60), np.arange(60) % 5
    message = load(STORED)
    assert (message.site, message.rows, message.surrogate.features.count > 0) == ("v1", 60, True)
    points = np.array([[0.7, 0.0], [0.5, 0.2], [0.9, -0.3], [0.6, 0.4]])
    eta = points[:, :1] + points[:, 1:] * x
    differences = message.surrogate(points) - (np.exp(eta) - y * eta).sum(axis=1)
    assert np.ptp(differences) < 0.01


def test_a_round_trip_changes_nothing(tmp_path, messages, answers, first_round):
    for content in (messages[0], answers[0], first_round.request, load(STORED)):
        path = content.save(tmp_path / "first")
        assert load(path).save(tmp_path / "second").read_bytes() == path.read_bytes()
    assert sorted(os.listdir(tmp_path)) == ["first", "second"]


def test_files_give_the_same_draws(tmp_path, messages, first_round):
    paths = [message.save(tmp_path / f"{message.site}.npz") for message in messages]
    actual, expected = aggregate(paths).idata.posterior["beta"], first_round.idata.posterior["beta"]
    np.testing.assert_array_equal(actual, expected)


def test_numpy_reads_it_without_pickle():
    with np.load(STORED, allow_pickle=False) as file:
        assert json.loads(file["header"].item())["version"] == 1
        assert sum(file[name].size for name in file if name != "header") == load(STORED).numbers


def test_a_failed_write_keeps_the_old_file(tmp_path, monkeypatch):
    def raise_disk_full(descriptor):
        raise OSError(28, "No space left on device")

    path = tmp_path / "message.npz"
    path.write_bytes(b"old")
    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(pg.GibbsError, match=r"message\.npz.*No space"):
        load(STORED).save(path)
    assert path.read_bytes() == b"old"
    assert os.listdir(tmp_path) == ["message.npz"]


def test_any_altered_byte_or_truncation_is_caught(tmp_path):
    content, path = STORED.read_bytes(), tmp_path / "bad.npz"
    for offset in range(0, len(content), 13):
        for corrupted in (
            content[:offset],
            content[:offset] + bytes([content[offset] ^ 4]) + content[offset + 1 :],
        ):
            path.write_bytes(corrupted)
            with pytest.raises(pg.GibbsError, match=r"bad\.npz.*altered"):
                load(path)


@pytest.mark.parametrize(
    ("header", "arrays", "cause"),
    [
        ({"version": 3}, {}, "version 3, which is newer"),
        ({}, {"linear": [np.nan, 1.0]}, "non-finite numbers in 'linear'"),
        ({}, {"frame": np.ones(7)}, "'frame' has the wrong size"),
        ({}, {"ridges": np.ones(100_000)}, "'ridges' has the wrong size"),
        ({}, {"error_slopes": -np.ones(4)}, "errors are out of range"),
        ({"rows": "many"}, {}, "not of the type int"),
        ({"weights": [0]}, {}, "weight is zero"),
        ({"variables": [{"shape": [10**6, 10**6]}]}, {}, "more than 400 elements"),
        ({"chart": {}}, {}, "lacks"),
    ],
)
def test_inconsistent_content(tmp_path, header, arrays, cause):
    with pytest.raises(pg.GibbsError, match=rf"edited\.npz.*{cause}"):
        load(write_edited_message(tmp_path, header, **arrays))


def test_oversized_and_missing_files(tmp_path):
    with open(tmp_path / "big.npz", "wb") as file:
        file.truncate(container.MAX_BYTES + 1)
    with pytest.raises(pg.GibbsError, match=r"big\.npz' is too large"):
        load(tmp_path / "big.npz")
    with pytest.raises(pg.GibbsError, match=r"Cannot read.*absent\.npz"):
        load(tmp_path / "absent.npz")


def test_members_that_are_pickled_compressed_or_misdeclared(tmp_path):
    with np.load(STORED) as file:
        members = dict(file)
    np.savez(tmp_path / "pickled.npz", **members | {"linear": np.array([{}], dtype=object)})
    np.savez_compressed(tmp_path / "packed.npz", **members | {"linear": np.zeros(10**6)})
    npy_header = io.BytesIO()
    declared = {"descr": "<f8", "fortran_order": False, "shape": (10**12,)}
    np.lib.format.write_array_header_1_0(npy_header, declared)
    np.savez(tmp_path / "claim.npz", header=members["header"])
    with zipfile.ZipFile(tmp_path / "claim.npz", "a") as archive:
        archive.writestr("linear.npy", npy_header.getvalue())
    for name, cause in (("pickled", "float64"), ("packed", "too large"), ("claim", "declares")):
        with pytest.raises(pg.GibbsError, match=rf"{name}\.npz.*{cause}"):
            load(tmp_path / f"{name}.npz")


def test_duplicates_name_both_files(tmp_path, messages):
    paths = [messages[0].save(tmp_path / name) for name in ("one.npz", "two.npz")]
    with pytest.raises(pg.GibbsError, match=r"Duplicate.*one\.npz.*two\.npz"):
        aggregate(paths)
