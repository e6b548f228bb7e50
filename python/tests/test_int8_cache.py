"""The int8 cache, dynamic and static, against the same small random models with their own attention."""

import copy
import pickle

import pytest
import torch
from conftest import needs_gpu
from decoders import CACHE, logits_in_chunks, small, transformers
from plain import Recorder, assert_close

import ferrokern as fk
from ferrokern.hf import Int8Cache, use_int8_cache

pytestmark = pytest.mark.usefixtures("no_grad")

TOLERANCE = 3e-2
TOKENS = 48
# A prefill, decodes, a second turn, a few drafted tokens, and decodes again.
CHUNKS = [9, 1, 1, 1, 20, 1, 3] + [1] * 12
MODELS = {
    "full": {"sliding_window": None},
    "window": {"sliding_window": 5},
    "softcap": {"kind": "Gemma2", "sliding_window": 7, "attn_logit_softcapping": 0.5, "query_pre_attn_scalar": 4},
    "sinks": {"kind": "GptOss", "sliding_window": 7, "num_local_experts": 2, "num_experts_per_tok": 2},
    "hybrid": {
        "kind": "Qwen3_5Text",
        "layer_types": ["linear_attention", "full_attention"],
        **dict.fromkeys(["linear_key_head_dim", "linear_value_head_dim"], 8),
        **dict.fromkeys(["linear_num_key_heads", "linear_num_value_heads"], 2),
    },
}
CACHES = {
    "dynamic": Int8Cache,
    "static": lambda config: Int8Cache(config, TOKENS + 3),
    "floats": lambda config: transformers.DynamicCache(config=config),
    "static floats": lambda config: transformers.StaticCache(config, TOKENS + 3),
}


def pair(name):
    return small(**MODELS[name]), small("eager", **MODELS[name])


def batch(padding):
    mask = torch.ones(3, TOKENS, dtype=torch.bool)
    mask[1, :4] = mask[2, :10] = False  # The last row has no token in the first chunk.
    if padding == "between":
        mask[0, 7:9] = mask[0, 12:25] = mask[1, 10] = mask[1, 34] = mask[2, 30:32] = mask[2, 40] = False
    return torch.randint(1, 64, (3, TOKENS)), None if padding == "none" else mask


def assert_real_close(got, wanted, mask):
    for row, real in enumerate(torch.ones(got.shape[:2], dtype=torch.bool) if mask is None else mask):
        assert_close(got[row, real], wanted[row, real], TOLERANCE)


@pytest.mark.parametrize("cache", CACHES)
@pytest.mark.parametrize("name", MODELS)
def test_chunks_on_any_cache_with_any_padding(device, name, cache):
    ours, theirs = pair(name)
    for padding in ("none", "left", "between"):
        tokens, mask = batch(padding)
        got = logits_in_chunks(ours, tokens, mask, CHUNKS, CACHES[cache](ours.config))
        wanted = logits_in_chunks(theirs, tokens, mask, CHUNKS, CACHES["floats"](theirs.config))
        assert_real_close(got, wanted, mask)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_a_later_mask_may_hide_stored_tokens(device, cache):
    tokens, mask = batch("between")
    results = []
    for model, make_cache in zip(pair("full"), (CACHES[cache], CACHES["floats"]), strict=True):
        inputs = {CACHE: make_cache(model.config)}
        model(tokens[:, :-1], **inputs)
        results.append(model(tokens[:, -1:], mask, **inputs).logits)
    assert_close(*results, TOLERANCE)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("prompt", [1, 12])
def test_a_large_bias_in_the_keys_costs_no_accuracy(device, cache, prompt):
    def biased(attention):
        torch.manual_seed(0)
        config = transformers.GPT2Config(vocab_size=64, n_embd=64, n_layer=2, n_head=2, initializer_range=0.15)
        model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention).eval()
        for block in model.transformer.h:
            block.attn.c_attn.bias.view(3, 2, 32)[1, :, :4] = 200
        return model

    ours, (tokens, mask) = biased("ferrokern_int8"), batch("left")
    got = logits_in_chunks(ours, tokens, mask, [prompt, 20] + [1] * (28 - prompt), CACHES[cache](ours.config))
    assert_real_close(got, biased("eager")(tokens, attention_mask=mask).logits, mask)


def size(cache):
    return sum(buffer.nbytes for layer in cache.layers for buffer in layer.buffers)


@pytest.mark.parametrize("max_cache_len", [None, 1000])
def test_a_sliding_window_drops_old_keys(max_cache_len):
    model = small(sliding_window=64, num_hidden_layers=1)
    cache = Int8Cache(model.config, max_cache_len)
    in_bf16 = 64 * 2 * 32 * 2 * 2
    for tokens in [300] + [1] * 60:
        model(torch.ones(1, tokens, dtype=torch.long), **{CACHE: cache})
        assert size(cache) < 0.8 * in_bf16
    assert cache.get_seq_length() == 360
    with pytest.raises(RuntimeError, match="tokens_to_remove is -100"):
        cache.crop(-100)


@pytest.mark.parametrize(("name", "cache"), [("full", "dynamic"), ("full", "static"), ("window", "dynamic")])
def test_the_cache_can_go_back_and_start_again(device, name, cache):
    model, (tokens, _) = small(**MODELS[name]), batch("none")
    cache = CACHES[cache](model.config)
    first = logits_in_chunks(model, tokens[:, :8], None, [8], cache)
    cache.activate_past_recording()
    wanted = logits_in_chunks(model, tokens[:, 8:], None, [2] * 20, cache)
    cache.crop(-40)
    assert_close(logits_in_chunks(model, tokens[:, 8:], None, [2] * 20, cache), wanted, 1e-3)
    cache.reset()
    assert torch.equal(logits_in_chunks(model, tokens[:, :8], None, [8], cache), first)


def test_a_full_static_cache_raises():
    model, tokens = small(sliding_window=None), torch.ones(2, 5, dtype=torch.long)
    with pytest.raises(RuntimeError, match="max_cache_len"):
        logits_in_chunks(model, tokens, None, [3, 1, 1], Int8Cache(model.config, 4))


def test_tokens_that_are_stored_by_hand_count(device):
    ours, theirs = pair("full")
    states, token = torch.randn(2, 1, 2, 6, 32), torch.ones(1, 1, dtype=torch.long)
    results = []
    for model, cache in ((ours, Int8Cache(ours.config)), (theirs, transformers.DynamicCache())):
        for layer in range(2):
            cache.update(*states, layer)
        results.append(model(token, **{CACHE: cache}).logits)
    assert_close(*results, TOLERANCE)


def test_a_shared_prefix_serves_a_batch(device):
    tokens, mask = batch("none")[0], torch.ones(3, TOKENS, dtype=torch.bool)
    mask[1, 8:20] = False
    results = []
    for model, make_cache in zip(pair("full"), (Int8Cache, CACHES["floats"]), strict=True):
        prefix = make_cache(model.config)
        model(tokens[:1, :8], **{CACHE: prefix})
        cache = copy.deepcopy(prefix)
        cache.batch_repeat_interleave(3)
        results.append(model(tokens[:, 8:], mask, **{CACHE: cache}).logits)
    assert_real_close(*results, mask[:, 8:])


def generate(model, tokens, mask, **options):
    options = {"max_new_tokens": 6, "do_sample": False, "disable_compile": True} | options
    return model.generate(tokens, attention_mask=mask, return_dict_in_generate=True, output_logits=True, **options)


def assert_generated_right(result, theirs, mask):
    """Holds the logits against the model's own for the same tokens, as a near tie may pick another token."""
    got = torch.stack(result.logits, 1)
    mask = torch.nn.functional.pad(mask.long(), (0, got.shape[1]), value=1)
    wanted = theirs(result.sequences, mask, position_ids=(mask.cumsum(1) - 1).clamp(min=0)).logits
    assert_close(got, wanted[:, -got.shape[1] - 1 : -1], TOLERANCE)


@pytest.mark.parametrize("implementation", [None, "static"])
@pytest.mark.parametrize("name", MODELS)
def test_generate_makes_the_cache_once_it_is_chosen(device, name, implementation):
    (ours, theirs), (tokens, mask) = pair(name), batch("left")
    use_int8_cache(ours)
    result = generate(ours, tokens, mask, cache_implementation=implementation)
    assert type(result[CACHE]) is Int8Cache and result[CACHE].is_compileable == (implementation == "static")
    assert_generated_right(result, theirs, mask)


@pytest.mark.parametrize("implementation", [None, "static"])
def test_layers_that_share_keys_in_a_chunked_prefill(device, implementation):
    options = {"num_hidden_layers": 4, "num_kv_shared_layers": 2, "sliding_window": 6, "initializer_range": 0.02}
    options |= {"layer_types": ["sliding_attention", "full_attention"] * 2, "global_head_dim": 32}
    options |= {"vocab_size_per_layer_input": 64, "hidden_size_per_layer_input": 8}
    ours, theirs = (small(attention, "Gemma4Text", **options) for attention in ("ferrokern_int8", "eager"))
    for layer in (*ours.model.layers, *theirs.model.layers):
        layer.self_attn.q_norm.weight.fill_(32**-0.5)  # Gemma 4 leaves the softmax's scale to this weight.
    tokens, mask = batch("between")
    use_int8_cache(ours)
    result = generate(ours, tokens, mask, cache_implementation=implementation, prefill_chunk_size=20)
    assert_generated_right(result, theirs, mask)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("name", ["full", "window"])
def test_beams_keep_their_own_keys(device, name, cache):
    (ours, theirs), (tokens, mask) = pair(name), batch("left")
    tokens, mask = tokens[:, :12], mask[:, :12]
    options = {"num_beams": 3, "output_scores": True, "length_penalty": 0.0, CACHE: CACHES[cache](ours.config)}
    result = generate(ours, tokens, mask, **options)
    # The logits that each winning beam saw on its way.
    result.logits = [step[beams] for step, beams in zip(result.logits, result.beam_indices.T, strict=True)]
    assert_generated_right(result, theirs, mask)


@pytest.mark.parametrize("name", ["full", "window"])
def test_assisted_decoding_with_a_pad_token_in_the_text(device, name):
    (ours, theirs), tokens = pair(name), torch.tensor([[5, 9, 0, 7, 3, 0, 8, 2]])
    assistant = small(**MODELS[name], num_hidden_layers=1)
    use_int8_cache(ours)
    use_int8_cache(assistant)

    def pad_now_and_then(text, scores):
        return scores + 100 * (torch.arange(64) == 0) * (text.shape[1] % 5 == 0)

    options = {"max_new_tokens": 24, "assistant_model": assistant, "logits_processor": [pad_now_and_then]}
    result = generate(ours, tokens, torch.ones_like(tokens), **options)
    assert type(result[CACHE]) is Int8Cache and 0 in result.sequences[0, 8:-1]
    assert_generated_right(result, theirs, torch.ones_like(tokens))


def test_the_choice_belongs_to_one_model_and_follows_its_copies():
    model, tokens = small(), torch.ones(1, 3, dtype=torch.long)

    def cache_of(model, **options):
        return type(generate(model, tokens, None, max_new_tokens=2, **options)[CACHE])

    use_int8_cache(torch.nn.ModuleList([model]))
    copies = copy.deepcopy(model), pickle.loads(pickle.dumps(model))
    assert cache_of(model, **{CACHE: transformers.DynamicCache()}) is cache_of(small()) is transformers.DynamicCache
    use_int8_cache(model, False)
    assert cache_of(model) is transformers.DynamicCache and set(map(cache_of, copies)) == {Int8Cache}
    copies[0].set_attn_implementation("sdpa")
    assert cache_of(copies[0]) is transformers.DynamicCache

    with pytest.raises(ValueError, match="must have 'ferrokern_int8'"):
        use_int8_cache(small("sdpa"))
    with pytest.raises(TypeError, match="model is MistralModel"):
        use_int8_cache(model.model)


def test_a_cache_that_was_pickled_without_an_offset_goes_on():
    (ours, theirs), (tokens, _) = pair("window"), batch("none")
    floats, cache = transformers.DynamicCache(), Int8Cache(ours.config)
    theirs(tokens[:, :-1], **{CACHE: floats})
    for layer, held in zip(cache.layers, floats.layers, strict=True):
        (k, k_scale), (v, v_scale) = (fk.quantize_int8(x.transpose(1, 2), "token") for x in (held.keys, held.values))
        vars(layer).clear()
        vars(layer).update(is_initialized=True, buffers=[k, v, k_scale, v_scale], length=TOKENS - 1)
    stored = pickle.dumps(cache, protocol=2).replace(b"hf._cache\nInt8Cache", b"hf\nInt8Cache")
    stored = stored.replace(b"hf._dynamic\nDynamicInt8Layer", b"hf\n_Int8Layer")
    assert b"ferrokern.hf._" not in stored
    got = ours(tokens[:, -1:], **{CACHE: pickle.loads(stored)}).logits
    assert_close(got, theirs(tokens[:, -1:], **{CACHE: floats}).logits, TOLERANCE)


def test_the_step_op_passes_opcheck(device):
    model, (tokens, mask) = small(sliding_window=None, num_hidden_layers=1), batch("between")
    with Recorder() as recorder:
        logits_in_chunks(model, tokens[:, :12], mask, [11, 1], Int8Cache(model.config))
    torch.library.opcheck(*recorder.calls[-1])


@pytest.mark.parametrize(("name", "padding"), [("softcap", "between"), ("hybrid", "none")])
def test_generate_compiles_one_whole_graph_for_all_decode_steps(name, padding):
    torch.compiler.reset()
    (ours, theirs), (tokens, mask), graphs = pair(name), batch(padding), []
    mask = torch.ones_like(tokens) if mask is None else mask
    use_int8_cache(ours)

    def backend(graph, _):
        graphs.append(graph)
        return graph

    config = transformers.CompileConfig(fullgraph=True, backend=backend, mode=None)
    config._compile_all_devices = True
    result = generate(ours, tokens, mask, cache_implementation="static", compile_config=config, disable_compile=False)
    assert len(graphs) == 1 and "cache_step" in graphs[0].code
    assert_generated_right(result, theirs, mask)


@needs_gpu
@pytest.mark.parametrize("name", ["full", "softcap", "hybrid"])
def test_generate_replays_cuda_graphs(name):
    torch.compiler.reset()
    torch._dynamo.utils.counters.clear()
    with torch.device("cuda"):
        (ours, theirs), (tokens, mask) = pair(name), batch("left")
    use_int8_cache(ours)
    options = {"compile_config": transformers.CompileConfig(fullgraph=True), "disable_compile": False}
    assert_generated_right(generate(ours, tokens, mask, cache_implementation="static", **options), theirs, mask)
    counters = torch._dynamo.utils.counters
    assert counters["stats"]["unique_graphs"] == 1 and not counters["inductor"]["cudagraph_skips"]


@needs_gpu
@pytest.mark.parametrize("name", ["full", "window"])
def test_a_step_on_a_static_cache_can_be_captured(name):
    """Capture fails on any wait for the GPU, and a replay is right only if no address has changed."""
    with torch.device("cuda"):
        (ours, theirs), (tokens, mask) = pair(name), batch("between")
    inputs = {"attention_mask": mask, CACHE: Int8Cache(ours.config, TOKENS)}
    logits_in_chunks(ours, tokens[:, :9], mask, [8, 1], inputs[CACHE])
    token, graph, got = tokens[:, 9:10].clone(), torch.cuda.CUDAGraph(), []
    with torch.cuda.graph(graph):
        logits = ours(token, **inputs).logits
    for column in tokens[:, 9:].split(1, 1):
        token.copy_(column)
        graph.replay()
        got.append(logits.clone())
    assert_real_close(torch.cat(got, 1), theirs(tokens, mask).logits[:, 9:], mask[:, 9:])
