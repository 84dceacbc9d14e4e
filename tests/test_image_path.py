import io
import os
import shutil
import struct
import sys
import zlib
from functools import partial
from pathlib import Path

import imagecodecs
import numpy as np
import pytest
import tifffile
import timm
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image, ImageCms
from torch import from_numpy

import nslabels
from helpers import encoded, load_all, picture, rows, save_teacher, stored_probabilities, view, write
from nslabels.io import decode
from nslabels.io.decode import examine
from nslabels.limits import BadImage
from nslabels.vision import fast_paths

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
    for name, found in loaded.items():
        assert np.abs(found - np.asarray(upright)).mean() < 6, name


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


def tiff(samples, **options):
    buffer = io.BytesIO()
    tifffile.imwrite(buffer, samples, **options)
    return buffer.getvalue()


RAMP = np.tile(np.linspace(0, 4095, 16), (16, 1)).astype(np.uint16)
RGB_RAMP = np.stack([RAMP, RAMP.T, RAMP // 2], -1)


@pytest.mark.parametrize(
    ("samples", "encode"),
    [
        (RAMP, imagecodecs.png_encode),
        (RGB_RAMP, imagecodecs.png_encode),
        (RAMP, lambda samples: tiff(samples, byteorder=">")),
        (RGB_RAMP, lambda samples: tiff(samples, compression="lzw")),
        (RGB_RAMP, lambda samples: tiff(samples.transpose(2, 0, 1), photometric="rgb", planarconfig="separate")),
        (RGB_RAMP, lambda samples: tiff(samples.astype(np.float32) / 4095, photometric="rgb")),
        (RAMP, lambda samples: tiff(np.rot90(samples), extratags=[(274, "H", 1, 6, True)])),
        (RAMP, lambda samples: encoded(Image.fromarray(samples), "PPM")),
    ],
)
def test_twelve_bit_images_share_one_scale_within_their_source(samples, encode):
    write("pool/bright.tif", encode(samples))
    write("pool/dim.tif", encode(samples // 8))
    assert "is white" in nslabels.add("pool").notes[0]
    loaded, expected = load_all(view(16)), np.atleast_3d(samples) * (255 / 4095)
    assert np.abs(loaded["bright.tif"] - expected).max() <= 1
    assert np.abs(loaded["dim.tif"] - expected / 8).max() <= 1


def test_deep_transparency_is_shown_over_white():
    write("pool/a.png", imagecodecs.png_encode(np.stack([RAMP, 65535 * (RAMP.T > 0).astype(np.uint16)], -1)))
    nslabels.add("pool")
    loaded = load_all(view(16))["a.png"]
    assert (loaded[0] == 255).all() and loaded[1, 0, 0] == 0


@pytest.mark.parametrize(
    "options", [{"planarconfig": "contig"}, {"planarconfig": "separate"}, {}, {"imagej": True}], ids=str
)
def test_many_bands_are_refused_by_name(options):
    shape = (16, 16, 13) if options.get("planarconfig") == "contig" else (13, 16, 16)
    with pytest.raises(BadImage, match="it has 13 bands"):
        examine(tiff(np.ones(shape, np.uint16), photometric="minisblack", **options))


def test_lab_avif_and_the_first_page_of_a_document():
    image = picture(0, (32, 32))
    lab = ImageCms.profileToProfile(
        image, ImageCms.createProfile("sRGB"), ImageCms.createProfile("LAB"), outputMode="LAB"
    )
    pages = {"save_all": True, "append_images": [picture(1, (32, 32))]}
    for data in (encoded(lab, "TIFF"), encoded(image, "AVIF", quality=90), encoded(image, "TIFF", **pages)):
        assert np.abs(np.asarray(decode.decode(data, {}), int) - image).mean() < 5


def test_heic_is_read_with_the_extra_and_names_it_without(monkeypatch):
    data = Path(__file__).with_name("blotches.heic").read_bytes()  # picture(0, (64, 48)), stored on its side
    assert np.abs(np.asarray(decode.decode(data, {}), int) - picture(0, (64, 48))).mean() < 5
    assert (examine(data).width, examine(data).height) == (64, 48)
    decode._heic_formats.cache_clear()
    monkeypatch.setitem(sys.modules, "pi_heif", None)
    with pytest.raises(BadImage, match=r"nslabels\[heic\]"):
        examine(data)


def png_claiming(side, bits):
    header = b"IHDR" + struct.pack(">IIBBBBB", side, side, bits, 0, 0, 0, 0)
    return encoded(picture(0))[:12] + header + struct.pack(">I", zlib.crc32(header)) + encoded(picture(0))[33:]


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_images_past_the_limits_are_refused_unread():
    for side, bits in [(16_000, 8), (100_000, 8), (100_000, 16)]:
        write(f"pool/{side}-{bits}.png", png_claiming(side, bits))
    os.truncate(write("pool/sparse.jpg", b""), 50 << 30)
    assert nslabels.add("pool").failed == 4
    assert rows("SELECT bool_and(contains(reason, 'limit')) FROM failures") == [(True,)]


@pytest.mark.filterwarnings("error")
def test_a_100_megapixel_photo():
    write("pool/a.jpg", encoded(picture(0, (1225, 817)).resize((12_251, 8_171), Image.Resampling.NEAREST), "JPEG"))
    nslabels.add("pool")
    assert np.abs(load_all(view((32, 48)))["a.jpg"] - picture(0, (48, 32))).mean() < 3


@pytest.mark.parametrize("size", [(1600, 1200), (1601, 1203)])
def test_large_jpegs_agree_with_a_full_decode(size):
    path = write("pool/a.jpg", encoded(picture(0, size), "JPEG", quality=95))
    nslabels.add("pool")
    theirs = timm.data.create_transform(32, crop_pct=1.0, interpolation="bicubic", use_prefetcher=True)(
        Image.open(path)
    )
    assert np.abs(load_all(view(32))["a.jpg"] - theirs.permute(1, 2, 0).numpy()).mean() < 1


def test_in_a_mixed_folder_each_file_gets_the_label_that_it_gets_alone(monkeypatch):
    monkeypatch.setattr(fast_paths, "FP32_LIMIT", 1)  # so that every job takes the same paths
    turned = Image.Exif()
    turned[ExifTags.Base.Orientation] = 6
    kinds = {
        "plain.jpg": lambda image: encoded(image, "JPEG"),
        "large.jpg": lambda image: encoded(image.resize((800, 640)), "JPEG"),
        "turned.jpg": lambda image: encoded(image, "JPEG", exif=turned),
        "cmyk.jpg": lambda image: encoded(image.convert("CMYK"), "JPEG"),
        "rgb.JPG": lambda image: encoded(image, "JPEG", keep_rgb=True),
        "grey.jpg": lambda image: encoded(image.convert("L"), "JPEG"),
        "png.jpg": lambda image: encoded(image.convert("RGBA")),
        "deep.png": lambda image: imagecodecs.png_encode(np.asarray(image, np.uint16) * 16),
        "deep.TIF": lambda image: tiff(np.asarray(image.convert("L"), np.uint16) * 257),
        "a.heic": lambda _: Path(__file__).with_name("blotches.heic").read_bytes(),
        **{f"a.{format}": partial(encoded, format=format) for format in ("webp", "tiff", "bmp", "gif", "avif")},
        "bad-half.jpg": lambda image: encoded(image, "JPEG")[:700],
        "bad-empty.png": lambda _: b"",
        "bad-bands.tif": lambda _: tiff(np.ones((13, 8, 8), np.uint16), photometric="minisblack"),
    }
    for seed, (name, make) in enumerate(kinds.items()):
        data = make(picture(seed, (40 + seed % 2, 30)))
        write(f"mixed/{name}", data)
        write(f"alone/{name}/{name}", data)
    options = {"teacher": save_teacher("teacher", list("abcde")), "precision": "fp32"}
    assert nslabels.infer("mixed", **options).added.failed == 3
    together = dict(zip(*stored_probabilities(), strict=True))
    assert len(together) == len(kinds) - 3
    for path, probs in together.items():
        shutil.rmtree("nslabels.db")
        nslabels.infer(Path("alone", Path(path).name), **options)
        assert np.allclose(stored_probabilities()[1][0], probs, atol=1e-3), path
