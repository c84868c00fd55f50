"""What a padded or packed batch costs: waits for the device, memory, copies and graph breaks.

Without a GPU, these go through `attention` with the tiled model in the kernels' place.
"""

import copy

import pytest
import torch
from functorch.compile import make_boxed_func
from torch._dynamo.backends.common import aot_autograd
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from flash_ladder import huggingface

transformers = pytest.importorskip("transformers")

aten = torch.ops.aten
SMALL = {"vocab_size": 16, "hidden_size": 32, "intermediate_size": 16, "num_hidden_layers": 2}
SMALL |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8, "sliding_window": 8}
SMALL |= {"initializer_range": 0.2, "pad_token_id": 0, "bos_token_id": None, "eos_token_id": None}


def models(kind, auto="AutoModelForCausalLM", **changes):
    """Ours in bf16, the oracle's in bf16, and the oracle's in fp32, all with the same weights."""
    config = transformers.AutoConfig.for_model(kind, **SMALL | changes)
    if kind == "llama":
        config.sliding_window = None
    name = huggingface.register(oracle=True)
    rounded = getattr(transformers, auto).from_config(config, attn_implementation=name)
    ours = copy.deepcopy(rounded.bfloat16().eval())
    ours.set_attn_implementation(huggingface.register())
    return ours, rounded, copy.deepcopy(rounded).float()


def assert_only_rounding(got, rounded, exact):
    """Ours may be off by twice what rounding the rest of the model costs, with exact attention."""
    assert (got - exact).norm() <= 2 * (rounded - exact).norm()


def batch(layout, length):
    index, cut = torch.arange(length), length // 3
    everything, restarting = index >= 0, torch.cat([index[:cut], index[:-cut]]).expand(2, -1)
    offsets = torch.tensor([0, cut, length, length + cut, 2 * length], dtype=torch.int32)

    def padded(is_token):
        return {"attention_mask": torch.stack([everything, is_token]).long()}

    return {"input_ids": torch.randint(1, 16, (2, length)), "use_cache": False} | {
        "plain": {},
        "right": padded(index < cut),
        "left": padded(index >= cut),
        "holes": padded(index % 5 != 2),
        "packed": {"position_ids": restarting},
        "packed and padded": {"position_ids": restarting} | padded(index < length - 2),
        "offsets": {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets.clone()},
    }[layout]


LAYOUTS = ["plain", "right", "left", "holes", "packed", "packed and padded", "offsets"]


class Costs(TorchDispatchMode):
    """Counts what would wait for a GPU, and notes the largest tensor and what reaches a kernel."""

    READS = (aten._local_scalar_dense, aten.nonzero, aten.equal, aten.masked_select)

    def __init__(self, monkeypatch):
        super().__init__()
        self.waits, self.waits_in_layers, self.largest, self.copies, self.calls = 0, 0, 0, 0, 0
        self.in_layer = None
        tolist = torch.Tensor.tolist
        monkeypatch.setattr(torch.Tensor, "tolist", lambda t: self.wait(t) or tolist(t))
        attend = transformers.AttentionInterface()[huggingface.register()]

        def watched(module, *arguments, **keywords):
            self.in_layer = {t.untyped_storage().data_ptr() for t in arguments[:3]}
            result = attend(module, *arguments, **keywords)
            self.in_layer = None
            return result

        monkeypatch.setitem(transformers.AttentionInterface._global_mapping, "ladder", watched)

    def wait(self, _):
        if torch._C._len_torch_dispatch_stack():  # not in the thread of the tiled model
            self.count_wait()

    def count_wait(self):
        self.waits += 1
        self.waits_in_layers += self.in_layer is not None

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        indexes = func.overloadpacket in (aten.index, aten.index_put, aten.index_put_)
        by_bools = indexes and any(t is not None and t.dtype == torch.bool for t in args[1])
        if func.overloadpacket in self.READS or by_bools:
            self.count_wait()
        if func is torch.ops.flash_ladder.forward.default:
            self.calls += 1
            self.copies += sum(
                t.untyped_storage().data_ptr() not in self.in_layer for t in args[:3]
            )
        result = func(*args, **kwargs or {})
        for each in filter(torch.is_tensor, tree_leaves(result)):
            self.largest = max(self.largest, each.untyped_storage().nbytes())
        return result


@pytest.fixture
def costs(device, monkeypatch):
    def of(run):
        with monkeypatch.context() as patches, Costs(patches) as counted:
            run()
        assert counted.calls
        return counted

    return of


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("kind", "auto"), [("gemma2", "AutoModelForCausalLM"), ("modernbert", "AutoModel")]
)
def test_a_batch_costs_no_pairs_no_copies_and_no_wait_in_a_layer(kind, auto, layout, costs):
    (ours, *_), inputs = models(kind, auto), batch(layout, 400)
    counted = costs(lambda: ours(**inputs))
    assert counted.largest < 400 * 400
    assert counted.copies == counted.waits_in_layers == 0
    assert counted.waits <= 2 * 6  # each of these has two kinds of layer, and so two masks


def test_the_counts_see_what_they_are_for(costs):
    (ours, *_), inputs = models("llama"), batch("packed", 400)
    own_mask = torch.ones(1, 1, 400, 400).tril().log()
    counted = costs(lambda: ours(**inputs, attention_mask=own_mask))
    assert counted.largest >= 400 * 400
    assert counted.waits_in_layers == 2  # both in the first layer
    assert costs(lambda: ours(**inputs | {"use_cache": True})).copies == 4  # K and V, in each


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("layout", ["plain", "left"])
def test_generation_never_copies_its_cache_or_waits_in_a_layer(layout, cache, costs):
    (ours, *_), inputs = models("llama"), batch(layout, 12) | {"use_cache": True}
    options = {"cache_implementation": cache, "disable_compile": True}
    prompt, more = (
        costs(lambda n=n: ours.generate(**inputs, **options, max_new_tokens=n)) for n in (1, 3)
    )
    assert more.waits_in_layers == 0
    assert more.calls == 3 * prompt.calls
    assert more.copies <= prompt.copies


def compiled_whole(function, graphs, **options):
    """Compile with no graph break allowed, and collect the graphs that call a kernel."""

    def keep(graph, _):
        if "flash_ladder" in graph.code:  # dynamo may compile a hook on its own
            graphs.append(graph)
        return make_boxed_func(graph.forward)

    torch.compiler.reset()  # or sizes that differ from an earlier test's would be dynamic
    backend = aot_autograd(fw_compiler=keep, bw_compiler=keep)
    return torch.compile(function, fullgraph=True, backend=backend, **options)


@pytest.mark.parametrize("layout", ["plain", "right", "packed", "packed and padded"])
def test_a_training_step_compiles_whole(layout, device):
    inputs, graphs, results = batch(layout, 37), [], []
    ours, *others = models("mistral", num_hidden_layers=1)
    for model in (compiled_whole(ours, graphs), *others):
        logits = model(**inputs).logits.float()
        loss = logits.logsumexp(-1).mean()
        results.append([logits, *torch.autograd.grad(loss, model.model.embed_tokens.weight)])
    for three in zip(*results, strict=True):
        assert_only_rounding(*three)
    assert len(graphs) == 2  # the forward and the backward
    values = tree_leaves([node.meta.get("val") for each in graphs for node in each.graph.nodes])
    shapes = [[str(size) for size in each.shape] for each in values if torch.is_tensor(each)]
    stored = {tuple(shape) for shape in shapes if shape.count("37") > 1}
    assert ["2", "37", "32"] in shapes
    assert not stored
    assert graphs[0].code.count("aten.nonzero") == layout.startswith("packed")  # its only wait


def test_a_model_that_slices_its_mask_compiles_whole(device):
    kinds = {"layer_types": ["full_attention"] * 2, "num_kv_shared_layers": 1}
    sizes = {"vocab_size_per_layer_input": 16, "global_head_dim": 8}
    ours, *others = models("gemma4_text", **kinds, **sizes)
    inputs = batch("left", 12) | {"logits_to_keep": 3}
    with torch.no_grad():
        assert_only_rounding(*(m(**inputs).logits for m in (compiled_whole(ours, []), *others)))


@pytest.mark.parametrize("layout", ["plain", "left"])
def test_generation_with_a_static_cache_is_one_graph(layout, device):
    graphs, results = [], []
    ours, *others = models("llama", num_hidden_layers=1)
    step = compiled_whole(ours.__call__, graphs)
    ours.get_compiled_call = lambda _: step
    ours._valid_auto_compile_criteria = lambda *_: True  # it would not compile on a CPU
    options = {"max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
    options["prefix_allowed_tokens_fn"] = lambda row, tokens: [len(tokens) % 16]
    inputs = batch(layout, 12) | {"use_cache": True}
    for model in (ours, *others):
        cache = "static" if model is ours else None
        with torch.device("cpu"):  # `generate` pins a tensor that it makes on the default device
            output = model.generate(**inputs, **options, cache_implementation=cache)
        results.append(torch.stack(output.logits))
    assert_only_rounding(*results)
    assert len(graphs) == 1


@pytest.mark.parametrize("layout", ["plain", "left"])
def test_generation_replays_a_cuda_graph(layout, gpu, monkeypatch):
    replays, replay, results = [], torch.cuda.CUDAGraph.replay, []
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda g: replays.append(g) or replay(g))
    options = {"max_new_tokens": 8, "output_logits": True, "return_dict_in_generate": True}
    options["prefix_allowed_tokens_fn"] = lambda row, tokens: [len(tokens) % 16]
    compiled = {"compile_config": transformers.CompileConfig(fullgraph=True)}
    compiled["cache_implementation"] = "static"
    with torch.device("cuda"):
        (ours, *others), inputs = models("llama"), batch(layout, 12) | {"use_cache": True}
    for model in (ours, *others):
        output = model.generate(**inputs, **options, **compiled if model is ours else {})
        results.append(torch.stack(output.logits))
    torch.compiler.reset()
    assert_only_rounding(*results)
    assert len(replays) >= 4


@torch.no_grad()
def test_a_mask_for_a_static_cache_can_be_made_in_the_graph(device):
    graphs, inputs = [], batch("left", 12)
    ours, *others = models("llama", num_hidden_layers=1)
    tokens, is_token = inputs["input_ids"], inputs["attention_mask"]
    cache = transformers.StaticCache(config=ours.config, max_cache_len=12)
    ours(tokens[:, :9], is_token, cache=cache)
    step = compiled_whole(ours, graphs)
    logits = [step(token.clone(), is_token, cache=cache).logits for token in tokens.split(1, 1)[9:]]
    assert_only_rounding(torch.cat(logits, 1), *(m(**inputs).logits[:, 9:] for m in others))
    assert len(graphs) == 1


def test_a_graph_does_not_pass_over_bad_offsets(model_for_kernels):
    (ours, *_), inputs = models("llama", num_hidden_layers=1), batch("plain", 6)
    with pytest.raises(RuntimeError, match="bad cu_seq_lens"):
        compiled_whole(ours, [])(**inputs, cu_seq_lens_q=torch.tensor([0, 4, 2, 12]))
