"""Trains a word-level language model whose logits never exist for a whole batch.

python -m examples.word_language_model
python -m examples.word_language_model --text book.txt --tied --prompt "it was"
python -m examples.word_language_model --stock --epochs 1     plain Keras, to compare the peak
"""

import collections
import math
import re

import keras
import numpy as np
import tensorflow as tf
from absl import app, flags

import tf_memsave as ms
from examples import text_files

TEXT = flags.DEFINE_string("text", None, "A text file; by default, Python's language reference.")
ENCODING = flags.DEFINE_string("encoding", None, "The file's encoding, if it is not Unicode.")
VOCABULARY = flags.DEFINE_integer("vocabulary", 10_000, "The most words to know.", lower_bound=2)
LENGTH = flags.DEFINE_integer("length", 256, "Words in a sequence.", lower_bound=1)
BATCH = flags.DEFINE_integer("batch", 16, "Sequences in a step.", lower_bound=1)
UNITS = flags.DEFINE_integer("units", 128, "The width of embedding and LSTM.", lower_bound=1)
EPOCHS = flags.DEFINE_integer("epochs", 5, "Passes over the text.", lower_bound=1)
TIED = flags.DEFINE_bool("tied", False, "Use the embedding as the output layer's kernel.")
STOCK = flags.DEFINE_bool("stock", False, "Use Keras' own LSTM and loss.")
PROMPT = flags.DEFINE_string("prompt", "the", "Words for the trained model to continue.")

UNKNOWN = 0
NO_LABEL = -1


class LanguageModel(keras.Model):
    def __init__(self, words, units, tied, lstm_class):
        super().__init__()
        self.embedding = keras.layers.Embedding(words, units)
        self.lstm = lstm_class(units, return_sequences=True)
        self.head = None if tied else keras.layers.Dense(words)

    def call(self, inputs):
        hidden = self.lstm(self.embedding(inputs))
        if self.head is None:
            return tf.matmul(hidden, self.embedding.embeddings, transpose_b=True)
        return self.head(hidden)


def split_words(text):
    return re.findall(r"\w+(?:['\u2019]\w+)*|[.,;:!?]", text.lower())


def sequences(codes, length):
    """Inputs and next words in rows of `length`. The last row is padded."""
    padding = (0, -(len(codes) - 1) % length)
    inputs, labels = (
        np.pad(codes[:-1], padding),
        np.pad(codes[1:], padding, constant_values=NO_LABEL),
    )
    return inputs.reshape(-1, length), labels.reshape(-1, length)


def continue_text(model, codes, count):
    @tf.function(input_signature=[tf.TensorSpec([None], tf.int32)])
    def draw_next(codes):
        known_words = model(codes[None])[:, -1, UNKNOWN + 1 :]
        return tf.random.categorical(known_words, 1)[0, 0] + UNKNOWN + 1

    for _ in range(count):
        codes = [*codes, int(draw_next(codes))]
    return codes


def main(argv):
    if len(argv) > 1:
        raise app.UsageError(f"Unexpected argument {argv[1]!r}. Give the file as --text.")
    try:
        words = split_words(text_files.read_text(TEXT.value, ENCODING.value))
    except ValueError as error:
        raise app.UsageError(str(error)) from None
    if len(words) < 20:
        raise app.UsageError(f"{TEXT.value} has {len(words)} words. Give a text with 20 or more.")

    cut = len(words) * 9 // 10
    commonest = collections.Counter(words[:cut]).most_common(VOCABULARY.value - 1)
    vocabulary = ["<unknown>", *(word for word, _ in commonest)]
    code_of = collections.defaultdict(lambda: UNKNOWN, zip(vocabulary, range(len(vocabulary))))
    codes = np.array([code_of[word] for word in words], np.int32)
    print(f"{len(words):,} words, with a vocabulary of {len(vocabulary):,}")

    if STOCK.value:
        lstm_class = keras.layers.LSTM
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True, ignore_class=NO_LABEL)
    else:
        lstm_class, loss = ms.layers.LSTM, ms.losses.LinearCrossEntropy(ignore_class=NO_LABEL)
    model = LanguageModel(len(vocabulary), UNITS.value, TIED.value, lstm_class)
    model.compile(keras.optimizers.Adam(1e-2, global_clipnorm=1.0), loss)
    history = model.fit(
        *sequences(codes[:cut], LENGTH.value),
        validation_data=sequences(codes[cut:], LENGTH.value),
        batch_size=BATCH.value,
        epochs=EPOCHS.value,
        callbacks=[ms.callbacks.MemoryMonitor()],
        verbose=2,
    )
    print(
        f"Perplexity on the last tenth of the text: {math.exp(history.history['val_loss'][-1]):.1f}"
    )

    prompt = [code_of[word] for word in split_words(PROMPT.value)] or [UNKNOWN]
    print(" ".join(vocabulary[code] for code in continue_text(model, prompt, 30)))


if __name__ == "__main__":
    app.run(main)
