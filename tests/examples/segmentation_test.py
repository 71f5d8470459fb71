import numpy as np
import pytest
from PIL import Image

from examples import segmentation
from tests import processes

_IMAGE, _MASK = segmentation.drawn_scene(64)
_IMAGE, _MASK = np.clip(_IMAGE[:61] * 255, 0, 255).astype("uint8"), _MASK[:61]


def saved(folder, image=_IMAGE, mask=_MASK, suffix="png"):
    paths = folder / "image.png", folder / f"mask.{suffix}"
    for pixels, path in zip((image, mask), paths):
        Image.fromarray(pixels).save(path)
    return paths


@pytest.mark.parametrize(
    "mask",
    [
        _MASK,
        _MASK.astype("uint8"),
        _MASK.astype("uint16") * 256,
        _MASK[..., None] * np.uint8([0, 0, 1]),
        np.uint8([9, 9, 9, 0]) + _MASK[..., None] * np.uint8([0, 0, 0, 255]),
    ],
    ids=["bits", "labels", "16 bits", "colour", "transparent"],
)
def test_a_mask_reads_the_same_however_it_was_saved(tmp_path, mask):
    image, marked = segmentation.read_scene(*saved(tmp_path, mask=mask))
    np.testing.assert_array_equal(image, _IMAGE)
    np.testing.assert_array_equal(marked, _MASK)


def test_an_image_of_16_bits_keeps_its_values(tmp_path):
    pixels = _IMAGE[..., 0].astype("uint16") * 200
    image, _ = segmentation.read_scene(*saved(tmp_path, image=pixels))
    np.testing.assert_array_equal(image, pixels[..., None])


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"mask": _MASK[1:]}, r"\(64, 61\) pixels and --mask \(64, 60\)"),
        ({"mask": _MASK.astype("uint8") + 1}, "shapes on black"),
        ({"suffix": "jpg"}, "PNG or TIFF"),
    ],
)
def test_refuses(tmp_path, files, message):
    with pytest.raises(ValueError, match=message):
        segmentation.read_scene(*saved(tmp_path, **files))


@pytest.mark.slow
def test_command_learns_as_stock_keras_does_and_draws(tmp_path):
    (image, mask), plot = saved(tmp_path), tmp_path / "result.png"
    options = f"--image={image}", f"--mask={mask}", f"--plot={plot}", "--compare", "--updates=80"
    output = processes.run_python("-m", "examples.segmentation", *options)
    stock, ours = map(float, output.split("Loss at step 3")[1].split()[:2])
    assert ours == pytest.approx(stock, abs=2e-4)
    assert float(output.split("union is ")[1][:4]) > 0.5
    assert Image.open(plot).width > 500
