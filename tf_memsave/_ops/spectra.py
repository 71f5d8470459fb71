"""Complex numbers and Fourier transforms."""

from collections.abc import Callable

import tensorflow as tf

from tf_memsave._ops.axes import Axes, Known
from tf_memsave._ops.elementwise import pointwise
from tf_memsave._ops.record import Record, copies_of_all


def _transform(count: int) -> Callable[[tf.Operation, Known], Axes]:
    """Over the last `count` axes. Those of a real transform change their length."""

    def rule(op: tf.Operation, known: Known) -> Axes:
        dims = known.dims(op.inputs[0])
        labels = [*range(len(dims) - count), *[None] * count]
        return Axes({0: labels}, {0: labels}, dims=None if op.inputs[1:] else dims)

    return rule


RECORDS = {
    "Angle Complex ComplexAbs Conj Imag Real": Record(axes=pointwise, scratch=copies_of_all),
    "FFT IFFT IRFFT RFFT": Record(axes=_transform(1), scratch=copies_of_all, passes=8),
    "FFT2D IFFT2D IRFFT2D RFFT2D": Record(axes=_transform(2), scratch=copies_of_all, passes=16),
    "FFT3D IFFT3D": Record(axes=_transform(3), scratch=copies_of_all, passes=24),
}
