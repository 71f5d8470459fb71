"""The constants that trade memory against time on any device. devices.py has the others."""

# --- Memory that no tensor shows

# An operand that has at most this share of a pointwise result's size is broadcast.
BROADCAST_SHARE = 1 / 16
# A convolution on a GPU gets room for a workspace as large as its images, up to this.
MOST_CUDNN_WORKSPACE_BYTES = 256 * 2**20
# What the allocator and a tensor list spend on each stored tensor.
BYTES_PER_TENSOR = 256
# What XLA's products and the executor take for themselves, as measured on a CPU.
MOST_RUNTIME_BYTES = 2.25 * 2**20
# The plain CPU kernel unfolds as many images at a time as it expects to fit the cache.
CONVOLUTION_WORKING_SET = 30 * 2**20
# It unfolds volumes only up to this many times the size of its tensors.
MOST_UNFOLDED_VOLUMES = 25
# Without oneDNN each thread's heap grows to the peak, and fragments add about this many peaks more.
FRAGMENTED_PEAKS = 2
# The sizes from which freed blocks may be given back to the system. The first is glibc's own.
HEAP_THRESHOLDS = tuple(2**n for n in range(25, 17, -1))
# Heaps may hold this much beyond a budget, so that a small step is not slowed for it.
HEAP_SLACK_BYTES = 48 * 2**20

# --- The margin of memory_budget="auto"

# oneDNN's pool doubles whenever it is full, which counts under `ulimit` though it is not touched.
AUTO_ADDRESS_OVERHEAD = 2.5
# At the first step on a CPU, TensorFlow makes a kernel for each op, or XLA compiles.
AUTO_BYTES_PER_OP, AUTO_XLA_BYTES = 16 * 2**10, 320 * 2**20
# A thread maps a stack and a heap when it starts to work. There is one for each core, and XLA's.
AUTO_ADDRESSES_PER_THREAD, AUTO_XLA_THREADS = 72 * 2**20, 8
# A GPU's pool that grows by doubling holds at most this many times what is in use. Its regions
# never merge, and the ends of those that it has outgrown take up to this share more.
GROWING_POOL_OVERHEAD, GROWING_POOL_WASTE = 4, 0.5
# However little is free, the margin leaves this share of it to the step.
AUTO_LEAST_SHARE = 0.1

# --- Loops

# The ops that start a span of a loop: its slices and its stores.
LAUNCHES_OF_A_SPAN = 20
# By default a loop recomputes only if it would take this many times the memory otherwise.
LEAST_LOOP_SAVING = 1.5
# Below this, recomputing saves nothing that anyone would notice.
NEGLIGIBLE_BYTES = 4 * 2**20
# Each pass gets at least this many checkpoints: a million steps then replay under 15 times.
FEWEST_CHECKPOINTS = 8
# A batch size that varies is rounded up to this many significant bits: by a quarter at most.
COMPILED_BATCH_BITS = 3
# The time to compile an unrolled span grows with its length.
LONGEST_UNROLLED_SPAN = 8
# A shorter loop is over before compiling it would pay.
FEWEST_STEPS_TO_COMPILE = 64
# What a process grows by once XLA has compiled anything. A loop must save that much to be compiled
# unasked. TensorFlow's own loop holds about this many times our outputs and reserves.
XLA_RESIDENT_BYTES, PLAIN_LOOP_COPIES = 128 * 2**20, 2
# A plain loop that makes less than this in all its steps is not worth the time to trace it again.
SMALLEST_LOOP_BYTES = 2**18
# Keras' own loop is as fast up to this many steps, if a row's states over all steps are this few.
FEW_STEPS = 16
FEW_VALUES_A_ROW = 1024
# An eager cell's constants up to this size are compared by value, to reuse its trace.
MOST_VALUES_TO_COMPARE = 2**14
# Training and inference, each with a short last batch.
PROGRAMS_FOR_EACH_OWNER = 4
# The kernels of this many different step functions are kept for reuse, with what XLA made of them.
KERNELS_KEPT = 32
# In eager mode a custom cell or body is compiled for this many shapes. Later ones run uncompiled.
MOST_COMPILED_VARIANTS = 8
# The most steps in one call of a compiled kernel, and how many such calls may overlap.
LONGEST_COMPILED_SPAN, COMPILED_SPANS_IN_FLIGHT = 256, 2

# --- Recomputing a function

# A tensor of integers or bools this small may be a shape, a list of axes or a padding.
MOST_VALUES_OF_A_SHAPE = 16
# Gradients read about a third of a block's tensors, but may read all those of the loss after it.
# So a byte of the loss takes the room of this many bytes of the block.
BLOCK_BYTES_PER_LOSS_BYTE = 3
# The gradients of a shared tensor with this many values are added up as they come.
FEWEST_VALUES_FOR_A_RUNNING_SUM = 2**12

# --- Steps

# A plan must save more than the error of the prediction, or it might make the peak worse.
WORTHWHILE_SHARE = 0.95
# Peaks within this factor of each other count as equal.
NEAR_LOWEST = 1.03
# The executor's freedom to run ops in parallel may raise the peak this far.
ORDER_SLACK = 1.02
# Beyond this many extra forward passes the graph grows much and the peak hardly falls.
MOST_PASSES = 6
# A coarse table finds the range of memory that a fine one then searches.
COARSE_BLOCKS, COARSE_SLOTS, FINE_SLOTS = 32, 192, 160
# A table's sizes are estimates, so it reaches this far beyond the plain peak, or beyond a budget.
COARSE_TABLE_REACH, FINE_TABLE_REACH = 1.05, 1.25
# A search for a plan that fits stops once it has narrowed its choices to this share.
SEARCH_PRECISION = 1 / 32
# Two gradient calls are planned as one if the later takes this share of its reads from before.
SHARE_THAT_JOINS_ROUNDS = 0.1
# Planning is cubic in the number of blocks and only linear in the number of ops.
MOST_BLOCKS = 80
# Tensors so small that all of them together hold this share of the memory are never dropped.
NEGLIGIBLE_SHARE = 0.005
# Rebuilding a tensor is cheap if it costs no more than moving it this many times.
CHEAP_PASSES = 24
# ...and takes no more than this many ops.
LONGEST_RECIPE = 32
# A dropout mask of this size is kept as bits. Packing or unpacking it moves it this many times.
SMALLEST_MASK_TO_PACK, PACKING_PASSES = 2**16, 6
# Ops that touch nothing above this share of the peak are left to run when they like.
UNORDERED_SHARE = 1 / 2048
# Sharing a budget among loops keeps this many partial answers, which bounds its time.
MOST_PARTIAL_ALLOCATIONS = 256
# How many ways to split a budget between the step and its loops are compared.
SPLITS_OF_A_BUDGET = 4
# Each budget that a loop offers its step is this share of the one before.
NEXT_ALLOWANCE = 0.7
# What no plan can look into is worth a word once it holds this much, and this share of the peak.
MUCH_BYTES, MUCH_SHARE = 2**18, 0.2
# Where XLA takes more than the budget, the planner aims lower by the same factor, times these in
# turn. Each try is a compilation.
XLA_MARGINS = (0.97, 0.85, 0.6)

# --- Swapping

# A copy to or from the host takes this many times as long as one within a GPU, as over PCIe 4.
HOST_COPY_PASSES = 60
# The device holds about this many tensors whose copies are under way.
COPIES_IN_FLIGHT = 2
# Between two checkpoints on the host, the layers store this many times a checkpoint's bytes.
STORED_FOR_A_SWAPPED_CHECKPOINT = (2, 4, 8, 16, 32, 64, 128)
# With no budget, recomputing and waiting for copies may take as long as this many forward passes.
MOST_SWAPPING_PASSES = 3

# --- Updates

# A large weight is updated in rows if it has this share of the largest one's size.
SHARE_OF_LARGEST_WEIGHT = 1 / 3
# Each block of rows costs some launches.
MOST_UPDATE_BLOCKS = 128
# The weight, its gradient, the optimizer's state and the temporaries between them.
UPDATE_BLOCKS_ALIVE = 8
# An update of the whole weight has this many temporaries of its size alive at once.
WHOLE_UPDATE_TEMPORARIES = 2

# --- Unknown shapes

# A step is planned for inputs with this many times the positions of those seen so far,
PLANNED_GROWTH = 16
# ...and for a sequence, an image or a volume with sides at least this long.
LONG_SIDES = (2048, 256, 64)
# A budget should hold at this many times that length, and the step be fast at this many times the
# length seen.
FAR_GROWTH, LIKELY_GROWTH = 4, 2
# Where no plan holds the budget that far, those within this factor of the lowest are as good.
NEAR_LOWEST_SHORTFALL = 1.25
# A batch takes the allowances of an earlier one that was longer by no more than this factor.
SIMILAR_LENGTH = 1.2
# The allowances for this many shapes of a batch are remembered.
BATCH_SHAPES_KEPT = 4096
# While a step is planned, the same few shapes are asked for again and again.
SIZED_BATCHES_KEPT = 6

# --- Chunks

# With no budget, a step is chunked only from this peak on, and if that brings its burden to
# this share.
SMALLEST_PEAK_TO_CHUNK, CHUNKED_BURDEN_SHARE = 32 * 2**20, 0.9
# A step that fits its budget still tries chunks if fitting adds this share to its time.
EXTRA_TIME_TO_TRY_CHUNKS = 0.1
# A length that is unknown when the step is traced is chunked as if it were at least this.
LONG_LENGTH = 2048
# A region starts from a tensor of at least this size.
SMALLEST_TENSOR_TO_CHUNK = 2**19
# A sparse update is summed by row from this size on, or at any unknown size for so small a table.
SMALLEST_SCATTER_TO_SUM, LARGEST_TINY_TABLE = 2**22, 2**16
# Each group of a convolution that is split costs some ops, in every trace.
MOST_GROUPS_CONVOLVED_APART = 32
# A tensor is large if it has this share of the largest one's elements. Each share is tried.
LARGE_SHARES = (1 / 5, 1 / 20, 1 / 80)
# The tensors down to this share are tried in chunks of the batch.
BATCH_SHARES = (1 / 1000,)
# Strips are tried if one row of the batch fills this many chunks, and before a budget is refused.
CHUNKS_IN_A_LARGE_ROW = 16
# Strips through all layers need no recomputation. Through only the largest, they have thin margins.
STRIP_SHARES = (1 / 80, 1 / 5)
# The product of the strides and dilations along a strip's way may be any divisor of this.
STRIDES_IN_STRIPS = 2**12 * 3**3 * 5**2 * 7
# With no budget, strips are so wide that their margins add this share to their work.
MARGIN_SHARE = 0.6
# Strips are also tried as tiles of one sample: as wide as the image, or so many times their margin.
DEFAULT_TILE_WIDTHS = (None, 8)
TILE_WIDTHS = (*DEFAULT_TILE_WIDTHS, 3, 1)
# Smaller tiles are slow. None is tried below this size, or this share of what stays whole.
NEGLIGIBLE_CHUNK_BYTES, NEGLIGIBLE_CHUNK_SHARE = 2**20, 0.1
# A score this low adds nothing to a softmax, beside any that a product gives.
MASKED_SCORE = -9e8
# A band of keys starts and ends at one of so many places: oneDNN keeps a kernel for each width.
BAND_STEPS = 8
# With fewer keys, those kernels and the tracing take more than skipping saves.
FEWEST_KEYS_TO_SKIP = 2048
# The tensors of a strip have many sizes, so an allocator's pool takes up to this much more.
STRIP_OVERHEAD = 1.4
# Each level of a region's checkpoints runs its recurrences once more.
MOST_LEVELS = 4
# In chunks a causal convolution copies its input once for each tap.
MOST_CHUNKED_TAPS = 16
# A budget is offered larger chunks for as long as they save this share of the region's time.
LEAST_TIME_SAVED = 0.01
# The work that sweeps may repeat, as a share of the plain step's, and if nothing else fits.
MOST_CHUNKED_SHARE_REPEATED, MOST_REPEATED_TO_FIT = 1, 2
# The same where they keep nothing. That grows with the depth, so few sweeps of strips try it.
MOST_REPEATED_KEEPING_NOTHING, MOST_SWEEPS_KEEPING_NOTHING = 3, 16
# A CPU's allocator may strand as much as one tensor of this size and this share of the budget.
HUGE_TENSOR_BYTES, HUGE_TENSOR_SHARE = 8 * 2**20, 1 / 4
# With no budget, a step that is chunked may start this many times as many kernels, however small.
MOST_LAUNCHES_MULTIPLIED = 10
# XLA's fusions leave this share of a region's time. A trip of its loop adds this many launches.
FUSED_TIME_SHARE, LAUNCHES_OF_A_TRIP = 0.5, 4
# A product reads its other operand, or adds to its result, once for each chunk. Chunks grow until
# that is this share of their work, but not beyond the sizes below or to fewer than this many.
CHUNK_OVERHEAD_SHARE, FEWEST_LARGE_CHUNKS = 1 / 32, 8
LARGE_CHUNK_TENSOR_BYTES, LARGE_CHUNK_BYTES = 16 * 2**20, 64 * 2**20
# On a CPU, two chunks at a time keep the cores busier. That is done if there are this many.
FEWEST_CHUNKS_TO_OVERLAP = 64
# A product takes an operand of this size in pieces that stay in the cache, but not in too many.
SMALLEST_OPERAND_FOR_PIECES, PIECE_BYTES, MOST_PIECES = 12 * 2**20, 2 * 2**20, 32
# Below this size, starting the ops of a chunk takes longer than running them.
SMALLEST_CHUNK_TENSOR_BYTES = 2**18
