"""Tests for the content digests of inputs."""

import hashlib
import os
import shutil

import pytest

from recontrast.io.inputs import compute_content_digest
from recontrast.io.location import VolumeChannel


@pytest.mark.parametrize(
    ("name", "header", "data_name"),
    [
        ("a.nii", "", "a.nii"),
        ("a.hdr", "", "a.img"),
        ("a.img", "", "a.hdr"),
        ("a.nhdr", "NRRD0004\ndata file: b.raw.gz\nencoding: gzip\n", "b.raw.gz"),
        ("a.nhdr", "NRRD0004\ndatafile: s%03d.raw 1 9 1\n", "s002.raw"),
        ("a.mhd", "NDims = 3\r\nElementDataFile = LIST\r\ns1.raw\r\ns2.raw\r\n", "s2.raw"),
    ],
)
def test_compute_content_digest_depends_only_on_content(tmp_path, name, header, data_name):
    (directory := tmp_path / "original").mkdir()
    (directory / name).write_text(header)
    (directory / data_name).write_text("1")
    expected = compute_content_digest(directory / name)
    copy = shutil.copytree(directory, tmp_path / "copy")
    os.utime(copy / data_name, (1, 1))
    assert compute_content_digest(copy / name) == expected
    (copy / data_name).write_text("2")
    shutil.copystat(directory / data_name, copy / data_name)
    assert compute_content_digest(copy / name) != expected


def test_compute_content_digest_distinguishes_channels(tmp_path):
    (path := tmp_path / "a.nii").write_text("1")
    assert compute_content_digest(VolumeChannel(path, 0)) != compute_content_digest(VolumeChannel(path, 1))


def test_compute_content_digest_matches_stored_format(tmp_path):
    (path := tmp_path / "a.nii").write_bytes(b"voxels")
    assert compute_content_digest(path) == hashlib.sha256(hashlib.sha256(b"voxels").digest()).hexdigest()
