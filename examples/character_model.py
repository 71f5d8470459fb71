"""A 2-layer LSTM that learns to predict the next character of a text.

python -m examples.character_model --text book.txt --updates 500 --prompt "Once"
python -m examples.character_model --compare    # beside stock Keras, from the same weights
python -m examples.character_model --static --length 128
"""

import dataclasses
import functools
import sys
import time

import numpy as np
from absl import app, flags

from examples import comparing, quiet, text_files

with quiet.tensorflow_import():
    import keras

    import tf_memsave as ms


@dataclasses.dataclass
class Settings:
    length: int = 1024
    batch_size: int = 16
    units: int = 160
    updates: int = 110
    static: bool = False
    memory_budget: str | None = None
    prompt: str | None = None


@dataclasses.dataclass
class Outcome:
    losses: list[float]
    growth: float
    first_seconds: float
    seconds: float
    sample: str


def build_model(alphabet_size, settings):
    options = {"return_sequences": True, "unroll": settings.static}
    return keras.Sequential(
        [
            keras.Input((settings.length,), dtype="int32"),
            keras.layers.Embedding(alphabet_size, 32),
            keras.layers.LSTM(settings.units, **options),
            keras.layers.LSTM(settings.units, **options),
            keras.layers.Dense(alphabet_size),
        ]
    )


def batches(codes, settings):
    """Endless random windows of the text, each with the same window one character on."""
    rng = np.random.default_rng(0)
    while True:
        starts = rng.integers(len(codes) - settings.length, size=(settings.batch_size, 1))
        windows = codes[starts + np.arange(settings.length + 1)]
        yield windows[:, :-1], windows[:, 1:]


def train(text, settings, stock=False):
    alphabet, codes = np.unique(list(text), return_inverse=True)
    keras.utils.set_random_seed(0)
    model = build_model(len(alphabet), settings)
    before = comparing.peak_of_process()
    if not stock:
        ms.convert(model, memory_budget=settings.memory_budget)  # This is the whole change.
    model.compile(
        keras.optimizers.Adam(0.01, global_clipnorm=1.0),
        keras.losses.SparseCategoricalCrossentropy(from_logits=True),
    )
    data, losses, times = batches(codes.astype(np.int32), settings), [], [time.perf_counter()]

    def note(batch, logs):
        losses.append(logs["loss"])
        times.append(time.perf_counter())
        model.reset_metrics()  # Otherwise each loss would be the mean of all so far.

    model.fit(
        data,
        steps_per_epoch=settings.updates,
        validation_data=next(data),
        validation_batch_size=settings.batch_size,
        callbacks=[keras.callbacks.LambdaCallback(on_train_batch_end=note)],
        shuffle=False,
        verbose=int(sys.stdout.isatty()),
    )
    growth, (first, *later) = comparing.peak_of_process() - before, np.diff(times)
    sample = continue_text(model, alphabet, settings) if settings.prompt and not stock else ""
    return Outcome(losses, growth, first, np.median(later), sample)


def continue_text(model, alphabet, settings, count=200):
    embedding, *lstms, head = model.layers
    codes = list(np.searchsorted(alphabet, list(settings.prompt)))
    states = [lstm.get_initial_state(1) for lstm in lstms]
    rng = np.random.default_rng(0)
    for position in range(len(codes) + count - 1):
        h = embedding(np.array([codes[position]]))
        for index, lstm in enumerate(lstms):
            h, states[index] = lstm.cell(h, states[index])
        if position == len(codes) - 1:
            codes.append(np.argmax(np.asarray(head(h))[0] + 0.7 * rng.gumbel(size=len(alphabet))))
    return "".join(alphabet[codes])


def check_text(text, settings):
    if len(text) <= settings.length:
        raise ValueError(
            f"The text has {len(text):,} characters, too few for --length={settings.length}. "
            "Give a longer text or a shorter length."
        )
    if unknown := set(settings.prompt or "") - set(text):
        raise ValueError(f"--prompt has {''.join(sorted(unknown))!r}, which the text never uses.")


def main(argv):
    if len(argv) > 1:
        raise app.UsageError(f"Unexpected argument {argv[1]!r}. Give a file as --text={argv[1]}.")
    options = flags.FLAGS
    settings = Settings(*(options[field.name].value for field in dataclasses.fields(Settings)))
    try:
        text = text_files.read_text(options.text, options.encoding)
        check_text(text, settings)
        print(f"Two LSTM layers, {settings.batch_size} x {settings.length:,} characters a step.")
        print(f"Training with tf_memsave for {settings.updates} steps...", flush=True)
        run = functools.partial(comparing.in_a_new_process, train) if options.compare else train
        outcomes = {"tf_memsave": (ours := run(text, settings))}
    except ValueError as error:
        sys.exit(str(error))
    if options.compare:
        briefly = dataclasses.replace(settings, updates=min(settings.updates, 10))
        print(f"Repeating the first {briefly.updates} steps with stock Keras...", flush=True)
        outcomes = {"stock Keras": run(text, briefly, True), **outcomes}
    print(f"\n{comparing.table(outcomes)}")
    if options.compare:
        print(f"\nAfter {settings.updates} steps, tf_memsave's loss is {ours.losses[-1]:.4f}.")
    if settings.prompt:
        print(f"\n{ours.sample}")


def define_flags():
    flags.DEFINE_string("text", None, "A text file. The default is Python's language reference.")
    flags.DEFINE_string("encoding", None, "The file's encoding, if it is not Unicode.")
    flags.DEFINE_integer("length", Settings.length, "Characters in a sequence.", lower_bound=2)
    flags.DEFINE_integer("batch_size", Settings.batch_size, "Sequences a step.", lower_bound=1)
    flags.DEFINE_integer("units", Settings.units, "Units in each LSTM.", lower_bound=1)
    flags.DEFINE_integer("updates", Settings.updates, "Training steps.", lower_bound=3)
    flags.DEFINE_bool("static", False, "Unroll the LSTMs. Tracing is slow, so use a short length.")
    flags.DEFINE_string("memory_budget", None, "The budget of a training step, such as 16MiB.")
    flags.DEFINE_string("prompt", None, "After training, have the model continue this text.")
    flags.DEFINE_bool("compare", False, "Also train stock Keras for ten steps, and compare.")


if __name__ == "__main__":
    define_flags()
    app.run(main)
