import struct

import numpy as np
import pytest
from PIL import Image, ImageCms

from ntjax.data import load, pictures
from ntjax.data.pictures import decode
from ntjax.errors import UsageError

SHAPE = (32, 32, 3)
NOISE = np.random.default_rng(0).integers(0, 256, SHAPE, np.uint8)
SRGB = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()


def flat(mode, colour):
    return Image.new(mode, (32, 32), colour)


@pytest.mark.parametrize(
    ("name", "image", "options", "shown"),
    [
        ("grey.png", flat("L", 90), {}, (90, 90, 90)),
        ("bilevel.png", flat("1", 1), {}, (255, 255, 255)),
        ("palette.png", flat("RGB", (10, 200, 30)).quantize(), {}, (10, 200, 30)),
        ("clear palette.gif", flat("RGB", (10, 200, 30)).quantize(), {"transparency": 0}, (255, 255, 255)),
        ("cmyk.jpg", flat("CMYK", (0, 255, 255, 0)), {}, (255, 0, 0)),
        ("deep.png", flat("I;16", 100 * 257), {}, (100, 100, 100)),
        ("deep.pgm", flat("I;16", 100 * 257), {}, (100, 100, 100)),
        ("clear deep.png", flat("I;16", 1000), {"transparency": 1000}, (255, 255, 255)),
        ("float.tif", flat("F", 0.2), {}, (51, 51, 51)),
        ("alpha.png", flat("RGBA", (255, 0, 0, 51)), {}, (255, 204, 204)),
        ("grey alpha.png", flat("LA", (0, 51)), {}, (204, 204, 204)),
        ("moving.gif", flat("RGB", "blue"), {"save_all": True, "append_images": [flat("RGB", "red")]}, (0, 0, 255)),
        ("misnamed.jpg", flat("RGB", (1, 2, 3)), {"format": "PNG"}, (1, 2, 3)),
    ],
)
def test_shown_as_a_viewer_does(put, name, image, options, shown):
    np.testing.assert_array_equal(decode(put(name, image, **options), SHAPE), np.broadcast_to(shown, SHAPE))


def exif(*more):
    """A quarter turn, and more tags."""
    tags = [struct.pack(">HHIHH", 0x0112, 3, 1, 6, 0), *more]
    return b"Exif\0\0MM\0*" + struct.pack(">IH", 8, len(tags)) + b"".join(tags) + bytes(4)


@pytest.mark.parametrize("suffix", ["png", "tif", "jpg", "webp"])
@pytest.mark.parametrize("pixels", [NOISE[:20], NOISE[:20, :, 0]], ids=["colour", "grey"])
def test_exif_rotation_turns_the_pixels_and_the_size(put, suffix, pixels):
    plain, turned = put(f"plain.{suffix}", pixels), put(f"turned.{suffix}", pixels, exif=exif())
    plain, turned = (load("", path=str(path)).read([0]).images[0] for path in (plain, turned))
    np.testing.assert_array_equal(turned, np.rot90(plain, -1))


@pytest.mark.parametrize(
    ("data", "turns"),
    [(b"Exif\0\0damaged!", 0), (exif(struct.pack(">HHI4s", 0x011A, 2, 3, b"72")), -1)],
    ids=["unreadable", "a resolution stored as text"],
)
def test_damaged_exif_does_not_cost_the_picture(put, data, turns):
    batch = load("", path=str(put("a.png", NOISE[:20], exif=data))).read([0])
    np.testing.assert_array_equal(batch.images, [np.rot90(NOISE[:20], turns)])


@pytest.mark.parametrize("mode", ["I", "F"])
def test_deep_grey_in_0_to_255_is_not_taken_for_black_or_white(put, mode):
    ((_, reason),) = load("", path=str(put("a.tif", flat(mode, 200)))).read([0]).skipped
    assert "up to 200 with no known white level" in reason


def test_a_folder_without_a_readable_picture_says_why(tmp_path):
    (tmp_path / "a.heic").write_bytes(b"")
    with pytest.raises(UsageError, match="a.heic: not an image in a supported format"):
        load("", path=str(tmp_path))


def test_colour_profile_is_applied(put):
    swapped = SRGB.replace(b"rXYZ", b"____").replace(b"bXYZ", b"rXYZ").replace(b"____", b"bXYZ")
    swapped = swapped.replace("sRGB".encode("utf-16-be"), "xBGR".encode("utf-16-be"))
    shown = decode(put("a.png", NOISE, icc_profile=swapped), SHAPE)
    np.testing.assert_allclose(shown.astype(int), NOISE[..., ::-1], atol=1)


@pytest.mark.parametrize("profile", [SRGB, b"damaged"], ids=["sRGB", "damaged"])
def test_other_profiles_leave_pixels_alone(put, profile):
    np.testing.assert_array_equal(decode(put("a.png", NOISE, icc_profile=profile), SHAPE), NOISE)


@pytest.mark.parametrize(
    ("size", "side", "resized", "corner"),
    [
        ((500, 375), 224, (341, 256), (58, 16)),
        ((333, 500), 224, (256, 384), (16, 80)),
        ((70, 64), 32, (35, 32), (2, 0)),
    ],
)
def test_resize_and_crop_round_as_torchvision_does(put, size, side, resized, corner):
    image, (left, top) = Image.fromarray(NOISE).resize(size), corner
    expected = np.asarray(image.resize(resized, Image.Resampling.BILINEAR))[top : top + side, left : left + side]
    np.testing.assert_array_equal(decode(put("a.bmp", image), (side, side, 3)), expected)


def test_unreadable_images_are_skipped_and_named(tmp_path, put, monkeypatch):
    monkeypatch.setattr(pictures, "MAX_PIXELS", 10_000)
    for path in (put("a.jpg"), put("b.png")):
        path.write_bytes(path.read_bytes()[:-300])
    put("c.png", NOISE), put("d.png", Image.new("L", (101, 100))), put("e.png", Image.new("L", (1, 100)))
    (tmp_path / "f.heic").write_bytes(b"")
    batch = load("cifar10", path=str(tmp_path)).read(range(6))
    assert (batch.sources, batch.indices.tolist()) == (["c.png"], [2])
    np.testing.assert_array_equal(batch.images, NOISE[None])
    reasons = {"a.jpg": "truncated", "b.png": "truncated", "d.png": "limit", "e.png": "limit", "f.heic": "not an image"}
    assert [source for source, reason in batch.skipped if reasons[source] in reason] == list(reasons)
