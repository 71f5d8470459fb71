"""A U-Net learns to segment one large image, which `convert` sends through it in strips.

python -m examples.segmentation --compare    # beside stock Keras, from the same weights
python -m examples.segmentation --image tile.png --mask roads.png --memory_budget 500MiB

With no files, it draws a noisy scene of discs and squares, and learns to mark the discs.
"""

import dataclasses
import functools
import pathlib
import sys
import time

import numpy as np
from absl import app, flags
from matplotlib.figure import Figure
from PIL import Image, ImageOps

from examples import comparing, quiet

with quiet.tensorflow_import():
    import keras

    import tf_memsave as ms

_LEVELS = 2


@dataclasses.dataclass
class Outcome:
    losses: list[float]
    growth: float
    first_seconds: float
    seconds: float
    marked: np.ndarray


def drawn_scene(side):
    """Discs are a little greener than squares, by less than the noise of one pixel."""
    rng = np.random.default_rng(0)
    image, mask = np.zeros((side, side, 3), "float32"), np.zeros((side, side), bool)
    rows, columns = np.ogrid[:side, :side]
    for index in range(60):
        (row, column), radius = rng.integers(side, size=2), side * rng.uniform(0.02, 0.05)
        down, across, is_disc = abs(rows - row), abs(columns - column), index % 2 == 0
        inside = (np.hypot if is_disc else np.maximum)(down, across) < radius
        image[inside], mask[inside] = (0.2, 0.35, 0.2) if is_disc else (0.3, 0.2, 0.3), is_disc
    return image + 0.2 * rng.standard_normal(image.shape, "float32"), mask


def read_scene(image_path, mask_path):
    """The mask is true wherever its file is neither black nor transparent."""
    image, mask = (ImageOps.exif_transpose(Image.open(path)) for path in (image_path, mask_path))
    if image.size != mask.size:
        raise ValueError(f"--image has {image.size} pixels and --mask {mask.size}. Resize one.")
    colours = np.asarray(mask.convert("RGBA"))
    marked = colours[..., :3].any(-1) & (colours[..., 3] > 0)
    # JPEG leaves specks that are not quite black around each shape.
    if Image.open(mask_path).format == "JPEG" or marked.all() or not marked.any():
        raise ValueError(f"--mask={mask_path} must be a PNG or TIFF of shapes on black.")
    # One channel may have 16 bits, which a conversion to colours would cut off.
    pixels = image if image.mode[0] in "IF" else image.convert("RGB")
    return np.atleast_3d(np.asarray(pixels, "float32")), marked


def unet(shape):
    layers, (rows, columns) = keras.layers, (-n % 2**_LEVELS for n in shape[:2])

    def block(x, filters):
        for _ in range(2):
            x = layers.Conv2D(filters, 3, padding="same", activation="relu")(x)
        return x

    image, skips = keras.Input(shape), []
    x = layers.ZeroPadding2D(((0, rows), (0, columns)))(image)  # Each level halves the sides.
    for level in range(_LEVELS):
        skips.append(block(x, 16 << level))
        x = layers.MaxPooling2D()(skips[-1])
    x = block(x, 16 << _LEVELS)
    for level in reversed(range(_LEVELS)):
        x = block(layers.Concatenate()([layers.UpSampling2D()(x), skips[level]]), 16 << level)
    return keras.Model(image, layers.Cropping2D(((0, rows), (0, columns)))(layers.Conv2D(1, 1)(x)))


def train(image, mask, updates, memory_budget=None, stock=False):
    keras.utils.set_random_seed(0)
    x, y = ((image - image.mean()) / image.std())[None], mask[None, ..., None].astype("float32")
    model, before, times = unet(image.shape), comparing.peak_of_process(), [time.perf_counter()]
    if not stock:
        ms.convert(model, memory_budget=memory_budget)  # This is the whole change.
    model.compile(keras.optimizers.Adam(2e-3), keras.losses.BinaryCrossentropy(from_logits=True))
    clock = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda *_: times.append(time.perf_counter())
    )
    history = model.fit(x, y, 1, updates, verbose=2 * sys.stdout.isatty(), callbacks=[clock])
    marked = model.predict(x, 1, verbose=0)[0, ..., 0] > 0
    growth, (first, *later) = comparing.peak_of_process() - before, np.diff(times)
    return Outcome(history.history["loss"], growth, first, np.median(later), marked)


def draw(image, mask, outcomes):
    figure = Figure((12, 3.4), layout="constrained")
    *pictures, peaks = figure.subplots(1, 4)
    shown = np.interp(image, np.percentile(image, [1, 99]), [0, 1])
    views = {"Image": shown, "Mask": mask, "Prediction": outcomes["tf_memsave"].marked}
    for axes, (title, pixels) in zip(pictures, views.items()):
        axes.imshow(pixels, cmap="gray")
        axes.set(title=title, xticks=[], yticks=[])
    bars = peaks.bar(list(outcomes), [job.growth / 2**20 for job in outcomes.values()])
    peaks.bar_label(bars, fmt="{:,.0f}")
    peaks.set(title="Growth of the process, MiB", ymargin=0.1)
    return figure


def main(argv):
    options = flags.FLAGS
    plot = pathlib.Path(options.plot)
    if len(argv) > 1 or bool(options.image) != bool(options.mask):
        raise app.UsageError("Give your own files as both --image and --mask.")
    if not plot.parent.is_dir() or plot.suffix.lower() not in (".png", ".pdf", ".svg", ".jpg"):
        raise app.UsageError(f"--plot={plot} must be a png, pdf, svg or jpg in an existing folder.")
    run = functools.partial(comparing.in_a_new_process, train) if options.compare else train
    try:
        files = options.image, options.mask
        image, mask = read_scene(*files) if options.image else drawn_scene(options.side)
        print(f"Training with tf_memsave for {options.updates} steps...", flush=True)
        outcomes = {
            "tf_memsave": (ours := run(image, mask, options.updates, options.memory_budget))
        }
    except (OSError, ValueError) as error:
        sys.exit(str(error))
    if options.compare:
        print("Repeating the first 3 steps with stock Keras...", flush=True)
        outcomes = {"stock Keras": run(image, mask, 3, None, True), **outcomes}
    draw(image, mask, outcomes).savefig(plot, dpi=80)
    overlap = (ours.marked & mask).sum() / (ours.marked | mask).sum()
    print(f"\n{comparing.table(outcomes)}\n")
    print(f"On the training image, the intersection over union is {overlap:.2f}. See {plot}.")


if __name__ == "__main__":
    flags.DEFINE_string("image", None, "An image file.")
    flags.DEFINE_string("mask", None, "An image of the same size, which is black where not marked.")
    flags.DEFINE_integer("side", 1024, "The side of the drawn scene, in pixels.", lower_bound=32)
    flags.DEFINE_integer("updates", 40, "Training steps.", lower_bound=3)
    flags.DEFINE_string("memory_budget", None, "The budget of a training step, such as 200MiB.")
    flags.DEFINE_string("plot", "segmentation.png", "The picture to write.")
    flags.DEFINE_bool("compare", False, "Also train stock Keras for three steps, and compare.")
    app.run(main)
