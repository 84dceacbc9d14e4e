import numpy as np
import pytest
import timm
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image
from torch import from_numpy

import nslabels
from helpers import encoded, load_all, picture, view, write
from nslabels.pixels import examine

sides = st.integers(9, 120)


@given(
    image=st.tuples(sides, sides),
    size=st.sampled_from([(32, 32), (33, 33), (24, 40)]),
    crop_pct=st.sampled_from([0.875, 0.9, 0.95, 1.0, 1.15]),
    crop_mode=st.sampled_from(["center", "squash", "border"]),
    interpolation=st.sampled_from(["bicubic", "bilinear"]),
)
def test_crops_equal_timms(image, size, crop_pct, crop_mode, interpolation):
    config = {"crop_pct": crop_pct, "crop_mode": crop_mode, "interpolation": interpolation}
    noise = np.random.default_rng(0).integers(70, 186, (*image, 3), np.uint8)
    theirs = timm.data.create_transform((3, *size), mean=(0.5,) * 3, use_prefetcher=True, **config)
    ours = view(size, **config).crop(from_numpy(noise).permute(2, 0, 1)[None])[0]
    assert (ours.int() - theirs(Image.fromarray(noise)).int()).abs().max() <= 2


def test_a_sliver_is_cropped_without_being_blown_up():
    sliver = np.zeros((1, 60_000, 3), np.uint8)
    sliver[:, 29_990:30_010] = 200
    write("pool/a.png", Image.fromarray(sliver))
    nslabels.add("pool")
    assert (load_all(view(512))["a.png"] == 200).all()


def test_all_exif_orientations_come_out_upright():
    upright, turn = picture(0, (48, 32)), Image.Transpose
    stored = [None, turn.FLIP_LEFT_RIGHT, turn.ROTATE_180, turn.FLIP_TOP_BOTTOM, turn.TRANSPOSE]
    stored += [turn.ROTATE_90, turn.TRANSVERSE, turn.ROTATE_270]
    for orientation, method in enumerate(stored, 1):
        exif = Image.Exif()
        exif[ExifTags.Base.Orientation] = orientation
        image = upright if method is None else upright.transpose(method)
        for format in ("JPEG", "TIFF", "PNG"):
            write(f"pool/{orientation}.{format}", encoded(image, format, exif=exif))
    nslabels.add("pool")
    assert nslabels.sql("SELECT DISTINCT width, height FROM images").to_pylist() == [{"width": 48, "height": 32}]
    loaded = load_all(view((32, 48)))
    assert len(loaded) == 24
    for name, pixels in loaded.items():
        assert np.abs(pixels - np.asarray(upright)).mean() < 6, name


def test_one_batch_of_every_kind_looks_as_a_viewer_shows_it():
    image = picture(0, (32, 32))
    clear = image.convert("RGBA")
    clear.paste((9, 9, 9, 0), (0, 0, 16, 32))
    on_white = image.copy()
    on_white.paste("white", (0, 0, 16, 32))
    kinds = {
        "plain.jpg": (encoded(image, "JPEG", quality=95), image),
        "progressive.jpg": (encoded(image, "JPEG", quality=95, progressive=True), image),
        "trailer.jpg": (encoded(image, "JPEG", quality=95) + b"video", image),
        "cmyk.jpg": (encoded(image.convert("CMYK"), "JPEG", quality=95), image),
        "rgb.jpg": (encoded(image, "JPEG", quality=95, keep_rgb=True), image),
        "grey.jpg": (encoded(image.convert("L"), "JPEG", quality=95), image.convert("L").convert("RGB")),
        "palette.png": (encoded(image.quantize()), image),
        "alpha.png": (encoded(clear), on_white),
        "png.jpg": (encoded(image), image),
        "a.webp": (encoded(image, "WEBP", lossless=True), image),
        "a.bmp": (encoded(image, "BMP"), image),
        "frames.gif": (encoded(image, "GIF", save_all=True, append_images=[picture(1, (32, 32))]), image),
    }
    for name, (data, _) in kinds.items():
        write(f"pool/{name}", data)
    nslabels.add("pool")
    loaded = load_all(view(32))
    for name, (_, expected) in kinds.items():
        assert np.abs(loaded[name] - np.asarray(expected)).mean() < 5, name
    assert [name for name, (data, _) in kinds.items() if examine(data).plain] == ["plain.jpg", "progressive.jpg"]


def test_twelve_bit_images_share_one_scale_within_their_source():
    ramp = np.tile(np.linspace(0, 4095, 16), (16, 1)).astype(np.uint16)
    write("pool/bright.png", Image.fromarray(ramp))
    write("pool/dim.tif", encoded(Image.fromarray(ramp // 8), "TIFF"))
    assert "4095 is white" in nslabels.add("pool").notes[0]
    loaded = load_all(view(16))
    assert (loaded["bright.png"].max(), loaded["dim.tif"].max()) == (255, 32)


@pytest.mark.parametrize("size", [(1600, 1200), (1601, 1203)])
def test_large_jpegs_agree_with_a_full_decode(size):
    path = write("pool/a.jpg", encoded(picture(0, size), "JPEG", quality=95))
    nslabels.add("pool")
    theirs = timm.data.create_transform(32, crop_pct=1.0, interpolation="bicubic", use_prefetcher=True)(
        Image.open(path)
    )
    assert np.abs(load_all(view(32))["a.jpg"] - theirs.permute(1, 2, 0).numpy()).mean() < 1
