"""Tests for atomic writes."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from recontrast.errors import RecontrastError, UsageError
from recontrast.io.atomic import remove_path, stage_directory, write_atomically, write_text
from recontrast.io.inputs import protect_inputs


def test_write_atomically_failure_leaves_directory_unchanged(tmp_path):
    def fail_with_disk_full(path):
        path.write_text("half")
        raise OSError(28, "No space left on device")

    (existing_path := tmp_path / "a.txt").write_text("old")
    with pytest.raises(RecontrastError, match=r"b\.txt cannot be written: no space left"):
        write_atomically(
            {existing_path: lambda path: path.write_text("new"), tmp_path / "b.txt": fail_with_disk_full},
            overwrite=True,
        )
    assert list(tmp_path.iterdir()) == [existing_path]
    assert existing_path.read_text() == "old"


@pytest.mark.parametrize("spelling", ["same", "dotted", "symlink", "hard_link", "directory", "data_file"])
def test_write_atomically_rejects_protected_input(tmp_path, spelling):
    (tmp_path / "in").mkdir()
    (header := tmp_path / "in/scan.mhd").write_text("NDims = 3\nElementDataFile = voxels 1.bin\n")
    (data_file := tmp_path / "in/voxels 1.bin").write_text("voxels")
    (tmp_path / "symlink").symlink_to(tmp_path / "in")
    (tmp_path / "hard_link").hardlink_to(header)
    path = {
        "same": header,
        "dotted": tmp_path / "in/../in/scan.mhd",
        "symlink": tmp_path / "symlink/scan.mhd",
        "hard_link": tmp_path / "hard_link",
        "directory": tmp_path / "in",
        "data_file": data_file,
    }[spelling]
    with protect_inputs(header, None), ThreadPoolExecutor() as executor:
        for operation in (partial(write_text, path, "new", overwrite=True), partial(remove_path, path)):
            with pytest.raises(UsageError, match="is an input"):
                executor.submit(operation).result()
    assert (header.read_text()[:5], data_file.read_text()) == ("NDims", "voxels")
    write_text(header, "new", overwrite=True)
    assert header.read_text() == "new"


@pytest.mark.parametrize("name", ["scores.csv", "figures/a.png"])
def test_stage_directory_rejects_protected_input(tmp_path, name):
    write_text(tmp_path / name, "old", overwrite=False)
    with (
        protect_inputs(tmp_path / name),
        pytest.raises(UsageError, match="is an input"),
        stage_directory(tmp_path, ["scores.csv", "figures"], overwrite=True) as staging_directory,
    ):
        write_text(staging_directory / name, "new", overwrite=False)
    assert (tmp_path / name).read_text() == "old"
