"""The costs that differ between kinds of device. Those that all share are in costs.py."""

import dataclasses
from collections.abc import Mapping

_MiB = 2**20


@dataclasses.dataclass(frozen=True, kw_only=True)
class Device:
    """An op takes the time of its launch, of its memory traffic, and of its multiplications.

    Attributes:
      bytes_per_second: What a pointwise op reads and writes.
      flops_per_second: The rate of a large matrix product.
      launch_seconds: The time to start an op.
      fork_seconds: The time to spread an op over the cores and to wait for them all.
      slow_kernels: By type of op, how many times as long it takes as those three rates say.
      random_passes: Drawing random numbers takes this many times as long as writing them.
      busy_kernel_seconds: Chunks multiply a step's launches only if their kernels take this long.
      efficient_span_bytes: A span of a loop this large repays its launch, and has large products.
      shortest_kept_span: In spans shorter than this, keeping everything is slower than recomputing.
      logits_per_chunk: What the loss holds at one time, by default.
      chunk_tensor_bytes: The size to aim at for a chunk's largest tensor.
      chunk_bytes: The same for all its tensors together.
      smallest_weight_for_rows: From this size on, a weight is updated in blocks of rows.
      update_block_bytes: The size of such a block.
      auto_overhead: An allocator takes this many times a step's peak.
      auto_runtime_bytes: What the first step takes besides.
    """

    is_gpu: bool
    bytes_per_second: float
    flops_per_second: float
    launch_seconds: float
    fork_seconds: float
    slow_kernels: Mapping[str, float] = dataclasses.field(default_factory=dict, compare=False)
    random_passes: float
    busy_kernel_seconds: float
    efficient_span_bytes: int
    shortest_kept_span: int
    logits_per_chunk: int
    chunk_tensor_bytes: int
    chunk_bytes: int
    smallest_weight_for_rows: int
    update_block_bytes: int
    auto_overhead: float
    auto_runtime_bytes: int

    def moving(self, size: float) -> float:
        return size / self.bytes_per_second

    def multiplying(self, count: float) -> float:
        return 2 * count / self.flops_per_second


_SLOW_ON_A_CPU: dict[str, float] = {
    "SoftmaxCrossEntropyWithLogits": 6,
    "SparseSoftmaxCrossEntropyWithLogits": 13,
    "Transpose": 1.6,
    "UnsortedSegmentSum": 4,
}
# With oneDNN, as measured on two cores with AVX-512. Only the ratios decide a plan. Chunks and
# blocks should stay in the cache. glibc and oneDNN keep freed blocks for reuse, and at the first
# step TensorFlow optimises the graph and makes its kernels.
CPU = Device(
    is_gpu=False,
    bytes_per_second=45e9,
    flops_per_second=300e9,
    launch_seconds=2e-6,
    fork_seconds=9e-6,
    slow_kernels=_SLOW_ON_A_CPU | {"Conv2DBackpropFilter": 1.4, "Einsum": 1.6},
    random_passes=16,
    busy_kernel_seconds=0,
    efficient_span_bytes=6 * _MiB,
    shortest_kept_span=1,
    logits_per_chunk=2**21,
    chunk_tensor_bytes=2 * _MiB,
    chunk_bytes=16 * _MiB,
    smallest_weight_for_rows=8 * _MiB,
    update_block_bytes=_MiB // 2,
    auto_overhead=1.5,
    auto_runtime_bytes=96 * _MiB,
)

CPU_WITHOUT_ONEDNN = dataclasses.replace(
    CPU,
    slow_kernels=_SLOW_ON_A_CPU
    | {"BatchMatMulV2": 1.7, "Einsum": 1.8, "MaxPoolGrad": 8, "Transpose": 3}
    | {"Conv2DBackpropFilter": 2.2, "Conv2DBackpropInput": 1.5}
    | {"Conv3D": 6, "Conv3DBackpropFilterV2": 40, "Conv3DBackpropInputV2": 15},
)
# XLA fuses pointwise ops, so that fewer are started and fewer of their results are written.
XLA_ON_A_CPU = dataclasses.replace(
    CPU,
    bytes_per_second=50e9,
    flops_per_second=200e9,
    launch_seconds=0.5e-6,
    fork_seconds=3e-6,
    slow_kernels={"Conv2DBackpropFilter": 2, "Conv2DBackpropInput": 1.5, "MaxPoolGrad": 25}
    | {"DepthwiseConv2dNative": 70, "DepthwiseConv2dNativeBackpropInput": 70}
    | {"DepthwiseConv2dNativeBackpropFilter": 20},
)
# Estimated from an A100's data sheet, and not timed. Chunks and blocks must fill the device. The
# margin of "auto" is for the allocator's fragments, and for cuDNN's workspaces.
GPU = Device(
    is_gpu=True,
    bytes_per_second=1.5e12,
    flops_per_second=60e12,
    launch_seconds=5e-6,
    fork_seconds=0,
    random_passes=2,
    busy_kernel_seconds=20e-6,
    efficient_span_bytes=64 * _MiB,
    shortest_kept_span=32,
    logits_per_chunk=2**24,
    chunk_tensor_bytes=32 * _MiB,
    chunk_bytes=256 * _MiB,
    smallest_weight_for_rows=128 * _MiB,
    update_block_bytes=8 * _MiB,
    auto_overhead=1.15,
    auto_runtime_bytes=256 * _MiB,
)
