"""`attn_implementation="ferrokern_int8"`, on SmolLM2 from Hugging Face (Apache-2.0) and on small random models."""

import subprocess
import sys

import pytest
import torch
from decoders import CACHE, small, transformers
from plain import Recorder, assert_close

Int8Cache = pytest.importorskip("ferrokern.hf").Int8Cache
pytestmark = pytest.mark.usefixtures("no_grad")

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = """A river begins as rain on high ground. Some of the water sinks into the soil, and the rest runs downhill in
small streams that join one another. Near its source the river is narrow and fast, and it cuts a steep valley. Lower
down it slows, drops the stones and sand that it has carried, and starts to wind across a flat plain. People have always
settled on such plains, because floods leave rich soil behind and boats can carry the harvest to market. The same floods
also destroy houses, so towns build walls along the banks. A wall protects one town, but sends the water on to the next
one faster. Engineers now often give the river room instead: they move the walls back, and let meadows fill in winter.
At last the river meets the sea, where the tide pushes salt water inland twice a day and birds feed on the mud."""


def smol(attention, device):
    try:
        model = transformers.AutoModelForCausalLM.from_pretrained(
            SMOL, attn_implementation=attention, dtype=torch.float32
        )
    except OSError:
        if device == "cuda":
            pytest.skip("this GPU machine cannot download the model")
        raise
    return model.to(device), transformers.AutoTokenizer.from_pretrained(SMOL, padding_side="left")


def test_smollm2_keeps_its_perplexity(device):
    perplexities = []
    for attention in ("sdpa", "ferrokern_int8"):
        model, tokenizer = smol(attention, device)
        tokens = torch.tensor([tokenizer(TEXT).input_ids])
        cache = transformers.DynamicCache() if attention == "sdpa" else Int8Cache(model.config)
        # All but the first chunk attend to the cache's codes, on the CPU too.
        logits = torch.cat([model(chunk, **{CACHE: cache}).logits for chunk in tokens.tensor_split([16], 1)], 1)
        perplexities.append(torch.nn.functional.cross_entropy(logits[0, :-1], tokens[0, 1:]).exp().item())
    print(perplexities)
    assert perplexities[1] != perplexities[0] and perplexities[1] == pytest.approx(perplexities[0], rel=0.02)


def test_a_left_padded_batch_generates_as_its_rows_do_alone(device):
    model, tokenizer = smol("ferrokern_int8", device)

    def generate(prompts):
        inputs = tokenizer(prompts, padding=True, return_tensors="pt").to(device)
        tokens = model.generate(**inputs, max_new_tokens=8, do_sample=False, **{CACHE: Int8Cache(model.config)})
        return tokenizer.batch_decode(tokens[:, inputs.input_ids.shape[1] :], skip_special_tokens=True)

    prompts = ["The capital of France is", "Count with me, slowly and with care: one, two, three, four,", "Water"]
    together = generate(prompts)
    assert "Paris" in together[0] and "five" in together[1]
    assert together == [generate([prompt])[0] for prompt in prompts]


def padded_batch():
    mask = torch.ones(2, 12, dtype=torch.long)
    mask[1, :9] = 0
    return {"input_ids": torch.randint(1, 64, (2, 12)), "attention_mask": mask}


@pytest.mark.parametrize("window", [None, 5])
def test_windows_and_padding_on_either_side(device, window):
    ours, theirs, batch = small(sliding_window=window), small("sdpa", sliding_window=window), padded_batch()
    for mask in (batch["attention_mask"], batch["attention_mask"].flip(1)):
        got, wanted = (model(batch["input_ids"], mask).logits[mask.bool()] for model in (ours, theirs))
        assert_close(got, wanted, 2e-2)


@pytest.mark.parametrize("window", [None, 5])
def test_a_compiled_model_gives_the_same(window):
    torch.compiler.reset()
    model, batch = small(sliding_window=window), padded_batch()
    batch["attention_mask"][0, 3:5] = 0
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    for inputs in (batch | {"use_cache": False}, {"input_ids": batch["input_ids"]}):
        assert torch.equal(compiled(**inputs).logits, model(**inputs).logits)


def test_each_call_takes_the_op_that_suits_it():
    model, tokens = small(num_hidden_layers=1), torch.ones(1, 20, dtype=torch.long)

    def ops(tokens, cache):
        with Recorder() as recorder:
            model(tokens, **{CACHE: cache})
        return [op.name().removeprefix("ferrokern::") for op, _ in recorder.calls]

    codes, floats = Int8Cache(model.config), transformers.DynamicCache()
    assert ops(tokens, codes) == ops(tokens[:, :1], codes) == ops(tokens, codes) == ["cache_step"]
    assert ops(tokens, floats) == ops(tokens, floats) == ["attention"]
    assert ops(tokens[:, :1], floats) == []


def test_what_we_cannot_honour_raises():
    model, tokens = small(), torch.ones(1, 4, dtype=torch.long)
    for cause, call in [
        ("3 columns for 4 tokens", lambda: model(tokens, torch.ones(1, 3), **{CACHE: Int8Cache(model.config)})),
        ("ready-made", lambda: model(tokens, torch.ones(1, 1, 4, 4, dtype=torch.bool))),
        ("not packed", lambda: model(tokens, position_ids=torch.tensor([[0, 1, 0, 1]]), use_cache=False)),
        ("output_attentions", lambda: model(tokens, output_attentions=True)),
        ("dropout", lambda: small(attention_dropout=0.1).train()(tokens)),
        ("max_cache_len is 0", lambda: Int8Cache(model.config, 0)),
        ("max_cache_len is 3", lambda: model(tokens, **{CACHE: Int8Cache(model.config, 3)})),
        ("must have 'ferrokern_int8'", lambda: Int8Cache(small("sdpa").config)),
        ("more than keys", lambda: Int8Cache(transformers.DeepseekV3Config(attn_implementation="ferrokern_int8"))),
    ]:
        with pytest.raises(ValueError, match=cause):
            call()


def gradients(model, **inputs):
    with torch.enable_grad():
        logits = model(**inputs).logits
        real = inputs.get("attention_mask", torch.ones(logits.shape[:2])).bool()
        return torch.cat([x.flatten() for x in torch.autograd.grad(logits[real].sin().sum(), list(model.parameters()))])


@pytest.fixture
def one_warning(monkeypatch):
    monkeypatch.setattr("ferrokern._fallback._warned", set())
    with pytest.warns(UserWarning, match="ferrokern_int8 runs the model's own code") as caught:
        yield
    assert sum("own code" in str(warning.message) for warning in caught) == 1


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("options", [{"sliding_window": None}, {"sliding_window": 5}, {"kind": "Gemma2"}], ids=str)
def test_gradients_are_the_models_own(one_warning, options, compiled):
    torch.compiler.reset()
    ours = small(**options)
    if compiled:
        ours = torch.compile(ours, backend="eager")
    theirs = small("eager", **options)
    batch = padded_batch()
    tokens = {"input_ids": batch["input_ids"]}
    packed = tokens | {"position_ids": torch.arange(12)[None] % 7, "use_cache": False}
    for inputs in (batch, tokens, packed):
        assert_close(gradients(ours, **inputs), gradients(theirs, **inputs))


def test_forward_mode_gradients_are_the_models_own(device, one_warning):
    embeddings, direction = torch.randn(2, 1, 6, 64)

    def tangent(model):
        return torch.func.jvp(lambda x: model(inputs_embeds=x).logits, (embeddings,), (direction,))[1]

    assert_close(tangent(small()), tangent(small("eager")))


def test_gradients_reach_new_tokens_past_an_int8_cache(device, one_warning):
    model = small()
    tokens = torch.randint(1, 64, (1, 12))
    results = []
    for cache in (Int8Cache(model.config), transformers.DynamicCache()):
        model(tokens[:, :8], **{CACHE: cache})
        results.append(gradients(model, input_ids=tokens[:, 8:], **{CACHE: cache}))
    assert_close(*results, 2e-2)

    cache = Int8Cache(model.config)
    with torch.enable_grad():
        model(tokens[:, :8], **{CACHE: cache})
    with pytest.raises(NotImplementedError, match="no backward pass"):
        gradients(model, input_ids=tokens[:, 8:], **{CACHE: cache})


def test_an_old_transformers_is_refused(monkeypatch):
    model = small()
    monkeypatch.setattr("transformers.__version__", "5.0.0")
    with pytest.raises(ImportError, match="ferrokern_int8 needs transformers 5"):
        model(torch.ones(1, 4, dtype=torch.long))


@pytest.mark.parametrize(
    "modules", ["ferrokern, transformers.modeling_utils", "transformers.modeling_utils, ferrokern"]
)
def test_it_is_registered_in_either_order_of_imports(modules):
    program = f"import {modules}; assert 'ferrokern_int8' in transformers.modeling_utils.ALL_ATTENTION_FUNCTIONS"
    subprocess.run([sys.executable, "-c", program], check=True)
