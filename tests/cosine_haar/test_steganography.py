"""Tests of message framing, trellis coding, `hide` and `reveal`."""

import itertools

import numpy as np
import pytest
import tifffile
from helpers import write_nifti
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from skimage import data, metrics

from recontrast import RecontrastError, capacity, hide, load, reveal
from recontrast.cosine_haar.image_io import read_image_2d
from recontrast.cosine_haar.steganography.framing import to_bytes, to_digits
from recontrast.cosine_haar.steganography.trellis import TrellisCode
from recontrast.utils.hashing import permute_indices


def make_noise(shape, dtype=np.uint8):
    return np.random.default_rng(0).integers(np.iinfo(dtype).max, size=shape, dtype=dtype, endpoint=True)


@given(st.binary(max_size=200))
def test_to_digits_round_trips(message):
    assert to_bytes(to_digits(message), len(message)) == message


@given(st.integers(1, 3000))
def test_permute_indices_returns_permutation(total):
    assert np.array_equal(np.sort(permute_indices(b"key", "test", total, np.arange(total))), np.arange(total))


@given(st.integers(0, 1000), st.integers(1, 8))
def test_find_changes_matches_exhaustive_search(seed, digit_count):
    rng = np.random.default_rng(seed)
    code = TrellisCode.plan(digit_count, 8, bytes([seed % 256]))
    values = rng.integers(255, size=8)
    digits = rng.integers(3, size=digit_count, dtype=np.int8)
    costs = np.concatenate([np.zeros((1, 8), np.int16), rng.integers(1, 60, (2, 8), np.int16)])
    changes = code.find_changes(values, digits, costs[1], costs[2])
    assert np.array_equal(code.compute_syndrome(values + changes), digits)
    candidates = np.array(list(itertools.product(range(3), repeat=8)))
    syndromes = (
        code._replace(segment_count=len(candidates)).compute_syndrome(values + candidates).reshape(len(candidates), -1)
    )
    assert (
        costs[changes, range(8)].sum()
        == costs[candidates, range(8)].sum(axis=1)[(syndromes == digits).all(axis=1)].min()
    )


@pytest.mark.parametrize("size", [6_000, 16_000])
def test_hide_round_trips_png_with_3_db_gain_over_lsb(size, tmp_path):
    cover = data.camera()
    message = make_noise(size).tobytes()
    hide(cover, message, "key", tmp_path / "out.png")
    assert reveal(tmp_path / "out.png", "key") == message
    lsb_image = cover.flatten()
    bits = np.unpackbits(np.frombuffer(message, np.uint8))
    lsb_image[: len(bits)] = lsb_image[: len(bits)] & 254 | bits
    trellis_psnr, lsb_psnr = (
        metrics.peak_signal_noise_ratio(cover, image)
        for image in (np.asarray(Image.open(tmp_path / "out.png")), lsb_image.reshape(cover.shape))
    )
    assert trellis_psnr > lsb_psnr + 3


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
@pytest.mark.parametrize("channels", [(), (3,), (4,)])
@pytest.mark.parametrize("extension", ["png", "tif"])
def test_hide_preserves_bit_depth_and_alpha(dtype, channels, extension, tmp_path):
    cover = make_noise((37, 50, *channels), dtype)
    path = tmp_path / f"out.{extension}"
    hide(cover, b"\0any\xffbytes", "key", path)
    stored = read_image_2d(path).data
    assert (stored.dtype, reveal(path, "key")) == (dtype, b"\0any\xffbytes")
    assert np.abs(stored.astype(int) - cover).max() <= 2
    assert np.array_equal(np.atleast_3d(stored)[..., 3:], np.atleast_3d(cover)[..., 3:])


@pytest.mark.parametrize("level", [0, 255])
def test_hide_fills_capacity_of_saturated_cover(level):
    cover = np.full((40, 45), level, np.uint8)
    for message in (b"", make_noise(capacity(cover)).tobytes()):
        assert reveal(hide(cover, message, "key"), "key") == message
    with pytest.raises(RecontrastError, match=f"holds at most {capacity(cover)} bytes"):
        hide(cover, bytes(capacity(cover) + 1), "key")


def test_hide_prefers_textured_blocks():
    cover = np.concatenate([make_noise((64, 128)), np.full((64, 128), 128, np.uint8)])
    changed = hide(cover, bytes(300), "key") != cover
    assert changed[:64].sum() > 2 * changed[64:].sum()


def test_hide_preserves_brain_mask_of_volume(coarse_t1, tmp_path):
    cover = write_nifti(tmp_path / "t1.nii", coarse_t1.data.astype(np.int16), coarse_t1.affine)
    hide(cover, b"case 7", "key", tmp_path / "out.nii.gz")
    assert reveal(tmp_path / "out.nii.gz", "key") == b"case 7"
    assert np.array_equal(load(tmp_path / "out.nii.gz").data > 0, load(cover).data > 0)


def test_reveal_rejects_wrong_key_and_damaged_image():
    message = make_noise(500).tobytes()
    image = hide(make_noise((64, 64)), message, "key")
    for invalid_image, key in (
        (image, "Key"),
        (image[:, :-1], "key"),
        (make_noise((64, 64)), "key"),
        (make_noise((2, 2)), "key"),
    ):
        with pytest.raises(RecontrastError, match="no message under this key"):
            reveal(invalid_image, key)
    image[20, 20:24] ^= 1
    with pytest.raises(RecontrastError, match=r"damaged|edited"):
        reveal(image, "key")


def test_hide_and_reveal_commands_round_trip_and_reject_invalid_arguments(run_cli, tmp_path):
    Image.fromarray(data.astronaut()[:64, :64]).save(cover := tmp_path / "cover.jpg")
    (message := tmp_path / "note.txt").write_bytes("süß".encode())
    assert run_cli("hide", cover, message, "-o", tmp_path / "out.png", "--key", "k").exit_code == 0
    assert run_cli("reveal", tmp_path / "out.png", "-o", tmp_path / "read", "--key", "k").exit_code == 0
    assert (tmp_path / "read").read_bytes() == message.read_bytes()
    assert "write .png" in run_cli("hide", cover, message, "-o", tmp_path / "out.jpg", "--key", "k").stderr
    assert run_cli("hide", cover, message, "-o", cover, "--key", "k", "--overwrite").exit_code == 2
    assert run_cli("reveal", tmp_path / "out.png", "-o", tmp_path / "unwritten", "--key", "x").exit_code == 1
    assert not (tmp_path / "unwritten").exists()


@pytest.mark.parametrize(
    ("samples", "options", "expected_reason"),
    [
        (make_noise((5, 40, 40)), {}, "several pages"),
        (make_noise((40, 40)), {"photometric": "miniswhite"}, "MINISWHITE"),
        (make_noise((40, 40), np.uint16), {"photometric": "miniswhite", "byteorder": ">"}, "MINISWHITE"),
        (make_noise((40, 40, 4)), {"photometric": "separated"}, "SEPARATED"),
        (make_noise((40, 40, 3), np.uint16), {"extratags": [(274, "H", 1, 6)]}, "orientation 6"),
        (make_noise((40, 40), np.int16), {}, "samples are int16"),
        (-make_noise((40, 40, 3), np.int16), {"photometric": "rgb"}, "samples are int16"),
        (make_noise((40, 40, 4)), {"extrasamples": ["unspecified"]}, "extra channels"),
    ],
)
def test_hide_rejects_tiff_that_it_cannot_preserve(tmp_path, samples, options, expected_reason):
    tifffile.imwrite(tmp_path / "cover.tif", samples, **options)
    with pytest.raises(RecontrastError, match=expected_reason):
        hide(tmp_path / "cover.tif", b"text", "key", tmp_path / "out.tif")


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
@pytest.mark.parametrize("channels", [(), (3,), (4,)])
@pytest.mark.parametrize("byteorder", ["<", ">"])
def test_hide_preserves_plain_tiff(tmp_path, dtype, channels, byteorder):
    tifffile.imwrite(tmp_path / "cover.tif", cover := make_noise((40, 50, *channels), dtype), byteorder=byteorder)
    hide(tmp_path / "cover.tif", b"text", "key", tmp_path / "out.tif")
    assert np.abs(tifffile.imread(tmp_path / "out.tif").astype(int) - cover).max() <= 2
    assert capacity(tmp_path / "out.tif") == capacity(cover)


def test_hide_rejects_animation(tmp_path):
    first, second = map(Image.fromarray, make_noise((2, 40, 40)))
    first.save(tmp_path / "cover.png", save_all=True, append_images=[second])
    with pytest.raises(RecontrastError, match="several pages or frames"):
        hide(tmp_path / "cover.png", b"text", "key", tmp_path / "out.png")
