"""Every row of the benchmark, with its targets. A row comes after those it is compared with.

The rows that are not `slow` must stay few enough to finish in half an hour on two cores.
"""

from benchmarks.rows import MEMORY, TIME, Row, Workload
from benchmarks.targets import (
    BOUNDED_FIRST_CALL,
    FIRST_CALL,
    HELD,
    NOISE,
    PREDICTED,
    PREDICTED_STOCK,
    RESTING,
    WITHIN_BUDGET,
    Target,
    at_most,
    less_memory,
    memory_within,
    no_faster_than,
    time_within,
)

_ONE_THREAD = {"environment": {"TF_NUM_INTEROP_THREADS": "1"}, "kinds": MEMORY, "slow": True}
_NATIVE = (RESTING, FIRST_CALL)  # The native kernel compiles nothing.
_WITHOUT_ONEDNN = {"environment": {"TF_ENABLE_ONEDNN_OPTS": "0"}}
# What each library reads to keep to the instructions of an AVX2 processor, where oneDNN is off.
_AVX2 = {
    "TF_MEMSAVE_NATIVE": "avx2",
    "TF_ENABLE_ONEDNN_OPTS": "0",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "ATEN_CPU_CAPABILITY": "avx2",
}
_PEERS = {
    "pytorch": {"function": "pytorch", "slow": True},
    "pytorch-checkpointed": {"function": "pytorch", "segment": 32},
    "equinox": {"function": "equinox"},
}


def all_rows():
    workloads = [
        *(_char_stack(), _long_attention()),
        _decoder_lm(),
        _padded(),
        _converted("convnet", less_memory(2)),
        _converted("large-image", less_memory(10), time_within(1.8), **_WITHOUT_ONEDNN),
        # Stock's own gradients are 6e-3 away from those in float64, and ours 5e-3.
        _converted("volume", less_memory(6), time_within(2), tolerance=0.015, **_WITHOUT_ONEDNN),
        _converted("wavenet", less_memory(12), time_within(1.6), **_WITHOUT_ONEDNN),
        _converted("bilstm-stack", less_memory(25), time_within(1), **_WITHOUT_ONEDNN),
        _converted("speech", less_memory(3)),
        _decorated("pinn", less_memory(10), time_within(1.5), BOUNDED_FIRST_CALL),
        _decorated("selective-scan", less_memory(8), time_within(1.3)),
        _decorated("attention-decoder", less_memory(8), time_within(1.5)),
        *(_resnet50(), _mlp64(), _transformer8()),
        *(_lstm2(), _stacked(), _stacked_avx2(), _budgets(), _stacked_long(), _static()),
        _plain("bigru", "recurrent:bigru", less_memory(10), time_within(0.4), *_NATIVE),
        *(_custom_cell(), _one_product(), _conv_lstm()),
        *(_fit(), _small_rnns(), _short_sequences(), _simulator()),
        _plain("language-model", "recurrent:language_model", less_memory(8), time_within(1)),
        _plain("hmm", "loops:hmm", less_memory(20), time_within(1)),
        _plain("kalman", "loops:kalman", less_memory(10), time_within(1.4), slow=True),
    ]
    return [row for workload in workloads for row in workload.rows] + _streaming() + _planning()


def _with_stock(name, model, **shared):
    workload = Workload(name, model, **shared)
    workload.stock()
    workload.stock("stock-xla", baseline="stock", mode="xla", slow=True)
    return workload


def _keras_model(name, **shared):
    function = "tensorflow_steps:train_on_batch"
    workload = Workload(name, name.replace("-", "_"), function=function, **shared)
    workload.stock()
    return workload


def _converted(name, *targets, **shared):
    workload = _keras_model(name, **shared)
    workload.converted("convert", *targets)
    return workload


def _decorated(name, *targets):
    workload = Workload(name, "custom_steps:" + name.replace("-", "_"))
    workload.stock()
    workload.decorated("decorator", *targets)
    return workload


def _plain(name, model, *targets, slow=False):
    workload = _with_stock(name, model, slow=slow)
    workload.ours("ours", *targets)
    workload.measured("stock")
    workload.measured("ours")
    return workload


def _custom_cell():
    workload = _plain(
        "custom-cell", "recurrent:custom_cell", less_memory(12), time_within(1), RESTING
    )
    return _pairs(workload, {"narrow": {"units": 32}}, time_within(1), slow=False)


def _one_product():
    workload = _plain("one-product", "recurrent:one_product", time_within(1), RESTING)
    dropout = {"batch": 32, "steps": 400, "units": 64, "dropout": 0.1}
    return _pairs(workload, {"dropout": dropout}, time_within(1), slow=False)


def _conv_lstm():
    workload = Workload("conv-lstm", "recurrent:conv_lstm")
    cases = {"small": {}, "large": {"side": 32, "channels": 8, "filters": 32}}
    _pairs(workload, cases, time_within(1), slow=False)
    return _pairs(workload, {"dropout": {"dropout": 0.1}}, time_within(1))


def _padded():
    workload = Workload("padded", "padded", function="tensorflow_steps:padded_fit")
    workload.stock()
    workload.converted("convert-80MiB", HELD, time_within(1.35), options={"memory_budget": "80MiB"})
    return workload


def _char_stack():
    workload = _keras_model("char-stack")
    workload.converted("convert-unchunked", options={"chunking": False})
    workload.stock("stock@1024", steps=1024, kinds=MEMORY)
    workload.converted("convert@1024", baseline="stock@1024", steps=1024, kinds=MEMORY)
    workload.converted(
        "convert",
        *(less_memory(25), memory_within(2.2, workload.key("convert@1024"))),
        *(time_within(1), time_within(1.15, workload.key("convert-unchunked")), BOUNDED_FIRST_CALL),
    )
    shape = {"function": "budget_steps:build", "steps": 2048, "kinds": MEMORY}
    workload.stock("stock@2048", **shape)
    budget = {"baseline": "stock@2048", "options": {"memory_budget": "24MiB"}}
    workload.converted("convert-24MiB@2048", HELD, PREDICTED, **budget, **shape)
    return workload


def _decoder_lm():
    workload = _converted("decoder-lm", less_memory(7), time_within(1.3), BOUNDED_FIRST_CALL)
    xla = {"function": "budget_steps:build", "xla": True, "kinds": MEMORY}
    workload.stock("stock-xla", **xla)
    budget = {"baseline": "stock-xla", "options": {"memory_budget": "300MiB"}}
    workload.converted("convert-xla-300MiB", HELD, PREDICTED, **budget, **xla)
    return workload


def _long_attention():
    workload = _keras_model("long-attention", steps=4096)
    workload.converted("convert", less_memory(35), time_within(1.15), BOUNDED_FIRST_CALL)
    workload.peer("pytorch-fused", "pytorch_attention")
    # On a CPU, PyTorch fuses attention only without dropout.
    plain = {"dropout": 0.0, "slow": True}
    workload.stock("stock-no-dropout", **plain)
    workload.converted("convert-no-dropout", baseline="stock-no-dropout", **plain)
    workload.peer("pytorch-fused-no-dropout", "pytorch_attention", "stock-no-dropout", **plain)
    return workload


def _lstm2():
    workload = _with_stock("lstm2", "recurrent:lstm2")
    workload.stock("stock-eager", baseline="stock", mode="eager", slow=True)
    workload.stock("recompute_grad", baseline="stock", variant="recompute_grad", slow=True)
    workload.ours("ours", less_memory(5), time_within(0.45), *_NATIVE)
    eager = {"baseline": "stock-eager", "mode": "eager", "slow": True}
    workload.ours("ours-eager", less_memory(5), time_within(0.65), **eager)
    workload.ours("ours-xla", less_memory(5), time_within(0.8), mode="xla", slow=True)
    workload.decorated(
        "decorator",
        *(less_memory(16), time_within(0.8), BOUNDED_FIRST_CALL, PREDICTED, PREDICTED_STOCK),
    )
    _budget(workload, "12MiB", slow=False, kinds=MEMORY)
    workload.measured("stock")
    workload.measured("ours")
    return workload


def _stacked():
    workload = Workload("lstm2-stacked", "recurrent:lstm2", stacked=True, steps=1024)
    workload.stock()
    workload.stock("recompute_grad", baseline="stock", variant="recompute_grad", slow=True)
    for name, peer in _PEERS.items():
        workload.peer(name, **peer)
    pytorch = workload.key("pytorch-checkpointed")
    workload.ours(
        "ours",
        *(less_memory(16), memory_within(1, pytorch)),
        *(time_within(0.48), time_within(0.7, pytorch), *_NATIVE),
    )
    workload.stock(
        "stock-xla", no_faster_than(workload.key("ours")), baseline="stock", mode="xla", slow=True
    )
    half = {"dtype": "mixed_bfloat16", "kinds": TIME}
    # Its gradients would differ from those of any baseline by more than the check allows.
    workload.ours("ours-bfloat16", time_within(1, workload.key("ours")), baseline=None, **half)
    workload.ours("ours-one-thread", less_memory(16), **_ONE_THREAD)
    workload.measured("stock")
    workload.measured("ours")
    # A further point for the plot of memory against length.
    workload.stock("stock@256", steps=256, kinds=MEMORY)
    workload.ours("ours@256", baseline="stock@256", steps=256, kinds=MEMORY)
    for name, peer in _PEERS.items():
        workload.peer(f"{name}@256", baseline="stock@256", steps=256, kinds=MEMORY, **peer)
    return workload


def _stacked_avx2():
    shared = {"environment": _AVX2, "kinds": TIME}
    workload = Workload("lstm2-stacked-avx2", "recurrent:lstm2", stacked=True, steps=1024, **shared)
    workload.stock()
    workload.peer("pytorch-checkpointed", **_PEERS["pytorch-checkpointed"], **shared)
    workload.ours("ours", time_within(0.55), time_within(1, workload.key("pytorch-checkpointed")))
    return workload


def _budgets():
    workload = Workload("lstm2-stacked", "recurrent:lstm2", stacked=True, steps=1024)
    own_targets = {
        "smallest": [WITHIN_BUDGET, at_most(8, "budget_mib", "a budget of at most 8 MiB")],
        "8MiB": [WITHIN_BUDGET, memory_within(1, workload.key("equinox")), time_within(0.9)],
        "16MiB": [WITHIN_BUDGET],
        "64MiB": [WITHIN_BUDGET],
        "256MiB": [WITHIN_BUDGET],
        "100%": [memory_within(1.1, workload.key("stock"))],
    }
    no_slower = []
    for budget, targets in own_targets.items():
        name, slow = f"budget-{budget}", budget not in ("smallest", "8MiB", "16MiB", "64MiB")
        workload.ours(name, *targets, *no_slower, memory_budget=budget, slow=slow)
        no_slower = [time_within(NOISE, workload.key(name))]
    return workload


def _stacked_long():
    shape = {"stacked": True, "steps": 10_240}
    workload = Workload("lstm2-stacked-long", "recurrent:lstm2", slow=True, **shape)
    workload.stock()
    # Rows that take turns are all alive at once, and these would not fit together.
    workload.stock("recompute_grad", baseline="stock", variant="recompute_grad", kinds=MEMORY)
    for name, peer in _PEERS.items():
        workload.peer(name, kinds=MEMORY, **peer | {"slow": True})
    targets, tenth = (less_memory(60), time_within(0.6)), "lstm2-stacked/ours"
    workload.ours("ours", *targets, memory_within(3.5, tenth), time_within(11, tenth))
    return workload


def _static():
    shape = {"batch": 64, "steps": 256, "unroll": True}
    workload = _with_stock("lstm2-static", "recurrent:lstm2", slow=True, **shape)
    workload.stock("recompute_grad", baseline="stock", variant="recompute_grad")
    workload.ours("ours", less_memory(6), time_within(1.3), FIRST_CALL)
    workload.decorated("decorator", less_memory(5), time_within(1.5), PREDICTED, PREDICTED_STOCK)
    workload.measured("stock")
    return workload


def _pairs(workload, cases, target, slow=True):
    """Times ours beside stock for each case. Slow cases have stock under XLA too."""
    for case, shape in cases.items():
        stock, shared = f"{case}-stock", {"kinds": TIME, "slow": slow, **shape}
        workload.stock(stock, **shared)
        workload.ours(f"{case}-ours", target, baseline=stock, **shared)
        if slow:
            workload.stock(f"{case}-stock-xla", baseline=stock, mode="xla", **shared)
    return workload


def _fit():
    shape = {"batch": 32, "steps": 128, "features": 64, "units": 256}
    workload = Workload("fit", "recurrent:two_layers", mode="fit", **shape)
    cases = {"lstm": {"layer": "LSTM"}, "gru": {"layer": "GRU"}}
    return _pairs(workload, cases, time_within(0.6), slow=False)


def _small_rnns():
    cases = {
        "x".join(map(str, shape)): dict(zip(("features", "units", "batch", "steps"), shape))
        for shape in ((1, 1, 1, 1024), (32, 32, 64, 128), (1024, 512, 32, 16))
    }
    return _pairs(Workload("small-rnns", "recurrent:simple_rnn"), cases, time_within(1.05))


def _short_sequences():
    workload = Workload("short", "recurrent:two_layers", batch=32, features=64, units=256)
    cases = {
        f"{layer.lower()}{steps}": {"layer": layer, "steps": steps}
        for layer, steps in (("LSTM", 1), ("LSTM", 8), ("GRU", 20))
    }
    return _pairs(workload, cases, time_within(1.05))


def _simulator():
    workload = Workload("simulator", "loops:simulator", slow=True)
    workload.stock("stock-while")
    workload.ours("while_loop", less_memory(20), baseline="stock-while")
    workload.stock(steps=10_000)
    workload.stock("stock-xla", baseline="stock", steps=10_000, mode="xla")
    workload.ours("scan", steps=10_000)
    tenth = workload.key("scan")
    workload.ours(
        "scan-100000",
        *(at_most(64, "mib", "under 64 MiB"), memory_within(3.5, tenth), time_within(11, tenth)),
        baseline=None,
        steps=100_000,
    )
    workload.measured("stock")
    return workload


def _mlp64():
    workload = _with_stock("mlp64", "deep:mlp")
    workload.stock("stock-eager", baseline="stock", mode="eager", slow=True)
    workload.stock("recompute_grad", baseline="stock", variant="recompute_grad", slow=True)
    workload.ours("Recompute", less_memory(5), time_within(1.35))
    for mode in ("eager", "xla"):
        name = f"Recompute-{mode}"
        workload.ours(name, less_memory(5), baseline=f"stock-{mode}", mode=mode, slow=True)
    workload.decorated("decorator", less_memory(6.5), time_within(1.35), PREDICTED, PREDICTED_STOCK)
    workload.decorated("decorator-one-thread", less_memory(6.5), **_ONE_THREAD)
    xla = {"baseline": "stock-xla", "mode": "xla", "slow": True}
    workload.decorated("decorator-xla", less_memory(5), time_within(1.5), **xla)
    _budget(workload, "20MiB", less_memory(12), time_within(2), slow=False)
    _budget(workload, "128MiB")
    workload.measured("stock")
    workload.measured("decorator")
    return workload


def _transformer8():
    workload = _with_stock("transformer8", "deep:transformer")
    workload.stock("recompute_grad", baseline="stock", variant="recompute_grad", slow=True)
    workload.ours("Recompute", less_memory(4), slow=True)
    workload.decorated("decorator", less_memory(5.5), time_within(1.4), PREDICTED, PREDICTED_STOCK)
    targets = (less_memory(1.5), time_within(1.1), PREDICTED)
    workload.decorated("decorator-speed", *targets, options={"checkpoints": "speed"}, slow=True)
    _budget(workload, "100MiB")
    workload.measured("stock")
    return workload


def _resnet50():
    workload = _with_stock("resnet50", "deep:resnet50")
    workload.decorated("decorator", less_memory(3.5), time_within(1.25), PREDICTED, PREDICTED_STOCK)
    workload.measured("stock")
    return workload


def _budget(workload, size, *targets, slow=True, **settings):
    settings |= {"options": {"memory_budget": size}, "slow": slow}
    workload.decorated(f"decorator-{size}", *targets, HELD, PREDICTED, **settings)


def _streaming():
    return [
        Row(
            f"streaming/{mode}" + "-varying-length" * varying,
            {"mode": mode, "varying_length": varying},
            targets=(at_most(5, "drift_mib", "under 5 MiB of drift"),),
            function="streaming:drift",
            kinds=MEMORY,
            eager_release=False,
            slow=True,
        )
        for mode in ("eager", "graph", "fit")
        for varying in (False, True)
    ]


def _planning():
    def row(name, function, *targets, **options):
        key, function = f"planning/{name}", f"planning:{function}"
        return Row(key, options, targets=targets, function=function, kinds=TIME)

    figure = "planning_seconds"
    linear = Target(
        "4x the ops in at most 6x the time", figure, figure, "planning/2500-ops", high=6
    )
    return [
        row("2500-ops", "graph", ops=2500),
        row("10000-ops", "graph", at_most(3, figure, "under 3 s"), linear, ops=10_000),
        row("million-steps", "loop", at_most(1, figure, "under 1 s"), steps=1_000_000),
    ]
