"""Every row of the benchmark, with its targets. A row comes after those it is compared with."""

from benchmarks.rows import MEMORY, TIME, Row, Workload
from benchmarks.targets import (
    FIRST_CALL,
    FIT_SPEEDUP,
    PREDICTED,
    PREDICTED_STOCK,
    WITHIN_BUDGET,
    Target,
    at_most,
    less_memory,
    memory_within,
    time_within,
)

_ONEDNN = {"environment": {"TF_ENABLE_ONEDNN_OPTS": "1"}}
_ONE_THREAD = {"environment": {"TF_NUM_INTEROP_THREADS": "1"}, "kinds": MEMORY}
_PEERS = {
    "pytorch": {"function": "pytorch"},
    "pytorch-checkpointed": {"function": "pytorch", "segment": 32},
    "equinox": {"function": "equinox"},
}
_NOISE = 1.1


def all_rows():
    workloads = [
        *(_lstm2(), _stacked(), _budgets(), _stacked_long(), _static()),
        _plain("bigru", "recurrent:bigru", less_memory(10), time_within(0.8)),
        _plain("custom-cell", "recurrent:custom_cell", less_memory(12), time_within(1.35)),
        *(_fit(), _small_rnns(), _short_sequences(), _simulator()),
        _plain("language-model", "recurrent:language_model", less_memory(8), time_within(1)),
        _plain("hmm", "loops:hmm", less_memory(20), time_within(1)),
        _plain("kalman", "loops:kalman", less_memory(10), time_within(1.4)),
        *(_mlp64(), _transformer8(), _resnet50()),
    ]
    return [row for workload in workloads for row in workload.rows] + _streaming() + _planning()


def _with_stock(name, model, slow_onednn=False, slow_xla=True, **shape):
    workload = Workload(name, model, **shape)
    workload.stock()
    workload.stock("stock-onednn", baseline="stock", slow=slow_onednn, **_ONEDNN)
    workload.stock("stock-xla", baseline="stock", mode="xla", slow=slow_xla)
    return workload


def _ours_on_both(workload, *targets, slow_onednn=False):
    workload.ours("ours", *targets)
    workload.ours("ours-onednn", *targets, baseline="stock-onednn", slow=slow_onednn, **_ONEDNN)


def _plain(name, model, *targets):
    workload = _with_stock(name, model)
    _ours_on_both(workload, *targets)
    workload.measured("stock", slow=name in ("bigru", "custom-cell"))
    workload.measured("ours", slow=True)
    return workload


def _lstm2():
    workload = _with_stock("lstm2", "recurrent:lstm2")
    workload.stock("stock-eager", baseline="stock", mode="eager")
    workload.stock("recompute_grad", baseline="stock", variant="recompute_grad", slow=True)
    _ours_on_both(workload, less_memory(5), time_within(0.65))
    workload.ours(
        "ours-eager", less_memory(5), time_within(0.65), baseline="stock-eager", mode="eager"
    )
    workload.ours("ours-xla", less_memory(5), time_within(0.8), mode="xla")
    workload.decorated("decorator", less_memory(5), time_within(0.7), PREDICTED, PREDICTED_STOCK)
    workload.measured("stock")
    workload.measured("ours")
    return workload


def _stacked():
    workload = _with_stock(
        "lstm2-stacked", "recurrent:lstm2", slow_xla=False, stacked=True, steps=1024
    )
    workload.stock("recompute_grad", baseline="stock", variant="recompute_grad")
    for name, peer in _PEERS.items():
        workload.peer(name, **peer)
    pytorch = workload.key("pytorch-checkpointed")
    _ours_on_both(
        workload,
        *(less_memory(16), time_within(0.6), memory_within(1, pytorch), time_within(1, pytorch)),
        *(time_within(1, workload.key(name)) for name in ("stock-onednn", "stock-xla")),
    )
    workload.ours("ours-one-thread", less_memory(16), **_ONE_THREAD)
    workload.measured("stock", slow=True)
    workload.measured("ours", slow=True)
    # A further point for the plot of memory against length.
    workload.stock("stock@256", steps=256, kinds=MEMORY)
    workload.ours("ours@256", baseline="stock@256", steps=256, kinds=MEMORY)
    for name, peer in _PEERS.items():
        workload.peer(f"{name}@256", baseline="stock@256", steps=256, kinds=MEMORY, **peer)
    return workload


def _budgets():
    workload = Workload("lstm2-stacked", "recurrent:lstm2", stacked=True, steps=1024)
    own_targets = {
        "smallest": [WITHIN_BUDGET, at_most(8, "budget_mib", "a budget of at most 8 MiB")],
        "8MiB": [WITHIN_BUDGET, less_memory(30), time_within(1)],
        "16MiB": [WITHIN_BUDGET],
        "64MiB": [WITHIN_BUDGET],
        "256MiB": [WITHIN_BUDGET],
        "100%": [memory_within(1.1, workload.key("stock"))],
    }
    no_slower = []
    for budget, targets in own_targets.items():
        workload.ours(f"budget-{budget}", *targets, *no_slower, memory_budget=budget)
        no_slower = [time_within(_NOISE, workload.key(f"budget-{budget}"))]
    return workload


def _stacked_long():
    workload = Workload("lstm2-stacked-long", "recurrent:lstm2", stacked=True, steps=10_240)
    workload.stock()
    workload.stock("stock-onednn", baseline="stock", slow=True, **_ONEDNN)
    workload.stock("recompute_grad", baseline="stock", variant="recompute_grad", slow=True)
    for name, peer in _PEERS.items():
        workload.peer(name, slow=True, **peer)
    targets, tenth = (less_memory(60), time_within(0.6)), "lstm2-stacked/ours"
    workload.ours("ours", *targets, memory_within(3.5, tenth), time_within(11, tenth))
    workload.ours("ours-onednn", *targets, baseline="stock-onednn", slow=True, **_ONEDNN)
    return workload


def _static():
    workload = _with_stock(
        "lstm2-static", "recurrent:lstm2", slow_onednn=True, batch=64, steps=256, unroll=True
    )
    workload.stock("recompute_grad", baseline="stock", variant="recompute_grad", slow=True)
    _ours_on_both(workload, less_memory(6), time_within(1.3), FIRST_CALL, slow_onednn=True)
    workload.decorated("decorator", less_memory(5), time_within(1.5), PREDICTED, PREDICTED_STOCK)
    workload.measured("stock", slow=True)
    return workload


def _pairs(workload, cases, target, with_xla=True):
    """Times ours beside stock for each case, with oneDNN off and on."""
    for suffix, settings in (("", {}), ("-onednn", _ONEDNN)):
        for case, shape in cases.items():
            stock, shared = f"{case}-stock{suffix}", {"kinds": TIME, **shape, **settings}
            workload.stock(stock, **shared)
            workload.ours(f"{case}-ours{suffix}", target, baseline=stock, **shared)
            if with_xla and not suffix:
                workload.stock(f"{case}-stock-xla", baseline=stock, mode="xla", slow=True, **shared)
    return workload


def _fit():
    shape = {"batch": 32, "steps": 128, "features": 64, "units": 256}
    workload = Workload("fit", "recurrent:two_layers", mode="fit", **shape)
    cases = {"lstm": {"layer": "LSTM"}, "gru": {"layer": "GRU"}}
    return _pairs(workload, cases, FIT_SPEEDUP, with_xla=False)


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
    workload = Workload("simulator", "loops:simulator")
    workload.stock("stock-while")
    workload.ours("while_loop", less_memory(20), baseline="stock-while")
    workload.stock(steps=10_000)
    workload.stock("stock-onednn", baseline="stock", steps=10_000, slow=True, **_ONEDNN)
    workload.stock("stock-xla", baseline="stock", steps=10_000, mode="xla", slow=True)
    workload.ours("scan", steps=10_000)
    tenth = workload.key("scan")
    workload.ours(
        "scan-100000",
        *(at_most(64, "mib", "under 64 MiB"), memory_within(3.5, tenth), time_within(11, tenth)),
        baseline=None,
        steps=100_000,
    )
    workload.measured("stock", slow=True)
    return workload


def _mlp64():
    workload = _with_stock("mlp64", "deep:mlp", slow_xla=False)
    workload.stock("stock-eager", baseline="stock", mode="eager")
    workload.stock("recompute_grad", baseline="stock", variant="recompute_grad")
    workload.ours("Recompute", less_memory(5), time_within(1.35))
    for mode in ("eager", "xla"):
        workload.ours(f"Recompute-{mode}", less_memory(5), baseline=f"stock-{mode}", mode=mode)
    targets = (less_memory(6.5), time_within(1.35), PREDICTED)
    workload.decorated("decorator", *targets, PREDICTED_STOCK)
    workload.decorated("decorator-onednn", *targets, baseline="stock-onednn", **_ONEDNN)
    workload.decorated("decorator-one-thread", less_memory(6.5), **_ONE_THREAD)
    workload.decorated(
        "decorator-xla", less_memory(5), time_within(1.5), baseline="stock-xla", mode="xla"
    )
    _budget(workload, "20MiB", less_memory(12), time_within(2))
    _budget(workload, "128MiB")
    for name in ("stock", "stock-onednn", "decorator"):
        workload.measured(name)
    return workload


def _transformer8():
    workload = _with_stock("transformer8", "deep:transformer")
    workload.stock("recompute_grad", baseline="stock", variant="recompute_grad")
    workload.ours("Recompute", less_memory(4))
    workload.decorated("decorator", less_memory(5.5), time_within(1.35), PREDICTED, PREDICTED_STOCK)
    speed_targets = (less_memory(1.5), time_within(1.1), PREDICTED)
    workload.decorated("decorator-speed", *speed_targets, options={"checkpoints": "speed"})
    _budget(workload, "100MiB")
    workload.measured("stock")
    return workload


def _resnet50():
    workload = _with_stock("resnet50", "deep:resnet50", slow_onednn=True)
    workload.decorated("decorator", less_memory(3.5), time_within(1.25), PREDICTED, PREDICTED_STOCK)
    workload.measured("stock")
    return workload


def _budget(workload, size, *targets):
    options = {"memory_budget": size}
    workload.decorated(f"decorator-{size}", *targets, WITHIN_BUDGET, PREDICTED, options=options)


def _streaming():
    return [
        Row(
            f"streaming/{mode}" + "-varying-length" * varying,
            {"mode": mode, "varying_length": varying},
            targets=(at_most(5, "drift_mib", "under 5 MiB of drift"),),
            function="streaming:drift",
            kinds=MEMORY,
            eager_release=False,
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
