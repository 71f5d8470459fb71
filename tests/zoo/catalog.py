"""The models of the zoo, the settings that each runs under, and the saving that each must show."""

import functools

from tests.tiling.chunks_support import forced_chunks
from tests.zoo import applications, architectures, comparison, plain_loops
from tests.zoo.random_graphs import random_task
from tests.zoo.training import Saving, Setting

SETTINGS = {
    "onednn": Setting(),
    "no_onednn": Setting(onednn=False),
    "xla": Setting(xla=True),
    "mixed": Setting(policy="mixed_bfloat16"),
    "mixed_xla": Setting(policy="mixed_bfloat16", xla=True),
    "budget": Setting(memory_budget="90%"),
    "chunks": Setting(around_converted=forced_chunks),
    "chunks_xla": Setting(xla=True, around_converted=forced_chunks),
    "chunks_mixed": Setting(policy="mixed_bfloat16", around_converted=forced_chunks),
    "mixed_xla_budget": Setting(policy="mixed_bfloat16", xla=True, memory_budget="90%"),
    "xla_budget_no_onednn": Setting(onednn=False, xla=True, memory_budget="90%"),
    "chunks_xla_no_onednn": Setting(onednn=False, xla=True, around_converted=forced_chunks),
    "chunks_mixed_budget": Setting(
        policy="mixed_bfloat16", memory_budget="10%", around_converted=forced_chunks
    ),
    "chunks_mixed_no_onednn": Setting(
        onednn=False, policy="mixed_bfloat16", around_converted=forced_chunks
    ),
}

_CLONES, _LOOP = Saving.RECOMPUTATION, Saving.ENGINE_LOOP

# Every model runs with oneDNN, whose rewrites come after ours, and under the settings beside it.
_ROWS = [
    (applications.convnext, _CLONES, ""),
    (applications.densenet, _CLONES, ""),
    (applications.efficientnet, _CLONES, "xla"),
    (applications.efficientnet_v2, _CLONES, ""),
    (applications.inception_resnet_v2, _CLONES, ""),
    (applications.inception_v3, _CLONES, ""),
    (applications.mobilenet, _CLONES, "no_onednn"),
    (applications.mobilenet_v2, _CLONES, ""),
    (applications.mobilenet_v3, _CLONES, ""),
    (applications.nasnet, _CLONES, ""),
    (applications.resnet, _CLONES, "no_onednn xla"),
    (applications.resnet_v2, _CLONES, ""),
    (applications.resnet50_fine_tuning, _CLONES, ""),
    (applications.vgg16, _CLONES | Saving.CHUNKS, "mixed"),
    (applications.vgg19, _CLONES, ""),
    (applications.xception, _CLONES, ""),
    (architectures.convnet, _CLONES, "xla mixed"),
    (architectures.unet, _CLONES, "mixed_xla"),
    (architectures.vit, _CLONES, "no_onednn xla"),
    (architectures.tied_decoder, _CLONES, "mixed mixed_xla"),
    (architectures.lora, _CLONES, "mixed"),
    (architectures.gan, _CLONES, "xla"),
    (architectures.vae, _CLONES, "no_onednn"),
    (architectures.siamese, _CLONES, "mixed"),
    (architectures.several_outputs, _CLONES, "xla"),
    (architectures.ctc_speech, _LOOP, "no_onednn budget"),
    (architectures.seq2seq, _LOOP, "xla mixed"),
    (architectures.video_lstm, _CLONES, ""),
    (architectures.conv_lstm, _LOOP, "no_onednn"),
    (architectures.graph_network, _CLONES, "xla"),
    (plain_loops.selective_scan, _LOOP, "xla budget"),
    (plain_loops.attention_decoder, _LOOP, "no_onednn"),
    (plain_loops.map_fn, _LOOP, "mixed"),
    (plain_loops.keras_scan, _LOOP, ""),
    (plain_loops.keras2_recurrent, _LOOP, ""),
]
MODELS = {make.__name__: (make, saving) for make, saving, _ in _ROWS}
CASES = [(make.__name__, name) for make, _, others in _ROWS for name in ["onednn", *others.split()]]

# Without oneDNN, a kernel's scratch outweighs a few layers. A share of a batch is 4 MiB at least.
MODELS["deep_convnet"] = functools.partial(architectures.convnet, depth=12), _CLONES
MODELS["large_unet"] = functools.partial(architectures.unet, size=96), _CLONES
CASES += [("deep_convnet", "no_onednn"), ("large_unet", "budget")]

for seed, setting in enumerate(["onednn"] * 16 + ["no_onednn"] * 2 + ["xla"] * 2):
    MODELS[f"random_{seed:02}"] = functools.partial(random_task, seed), _CLONES
    CASES.append((f"random_{seed:02}", setting))

# In tiny chunks. The other applications repeat the blocks of these, and take minutes.
_CHUNKED = {
    "chunks": """convnext mobilenet_v3 resnet vgg16 convnet unet vit tied_decoder lora gan vae
        siamese several_outputs ctc_speech seq2seq video_lstm graph_network selective_scan
        random_00 random_01 random_02 random_03 random_04 random_05""",
    "chunks_xla": "tied_decoder unet",
    "chunks_mixed": "tied_decoder convnet",
}
CASES += [(model, setting) for setting, models in _CHUNKED.items() for model in models.split()]

# The part that CI runs. Any two settings, each on or off, meet in one of these cases.
PAIRWISE = [
    ("convnet", "onednn"),
    ("random_03", "onednn"),
    ("gan", "onednn"),
    ("selective_scan", "budget"),
    ("siamese", "mixed_xla_budget"),
    ("siamese", "xla_budget_no_onednn"),
    ("tied_decoder", "chunks_xla_no_onednn"),
    ("convnet", "chunks_mixed_budget"),
    ("convnet", "chunks_mixed_no_onednn"),
]
CASES += [case for case in PAIRWISE if case not in CASES]


def check(model, setting):
    make_task, saving = MODELS[model]
    if SETTINGS[setting].around_converted is forced_chunks:
        saving = Saving.CHUNKS
    elif SETTINGS[setting].memory_budget:  # Either may be the faster way to meet it.
        saving |= Saving.CHUNKS
    comparison.check(make_task, SETTINGS[setting], saving)
