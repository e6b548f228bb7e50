"""The int8 cache, and choosing it once for a model."""

from functools import partial
from typing import Any

from torch.nn import Module
from transformers import cache_utils
from transformers.cache_utils import Cache, DynamicCache, StaticCache

from ferrokern import _versions
from ferrokern.hf._dynamic import DynamicInt8Layer
from ferrokern.hf._layer import Int8Layer
from ferrokern.hf._mask import NAME
from ferrokern.hf._static import RingInt8Layer, StaticInt8Layer

# transformers has no registry of caches. This is the method that its own models override to bring theirs.
_HOOK = "_prepare_cache_for_generation"


class Int8Cache(Cache):
    """Keys and values in int8, with a scale for each token and head, for a model with this `config`.

    With `max_cache_len` it is a static cache, for torch.compile and CUDA graphs. Without, it grows as it needs. The
    recurrent layers of a hybrid model keep their states as transformers does.
    """

    def __init__(self, config: Any, max_cache_len: int | None = None) -> None:
        _versions.require("transformers", _versions.TRANSFORMERS, "Int8Cache")
        if max_cache_len is not None and (type(max_cache_len) is not int or max_cache_len < 1):
            raise ValueError(f"max_cache_len is {max_cache_len!r}, but must be None or a whole number from 1 up")
        config = config.get_text_config(decoder=True)
        if config._attn_implementation != NAME:
            raise ValueError(f"config has attn_implementation={config._attn_implementation!r}, but must have {NAME!r}")
        floats = DynamicCache(config=config) if max_cache_len is None else StaticCache(config, max_cache_len)
        layers = [_in_int8(layer, max_cache_len) for layer in floats.layers]
        if hasattr(config, "kv_lora_rank") or not any(isinstance(layer, Int8Layer) for layer in layers):
            raise ValueError(f"config is for {config.model_type}, whose layers cache more than keys and values")
        super().__init__(layers=layers)


def _in_int8(layer: Any, max_cache_len: int | None) -> Any:
    """Our layer in place of one of transformers' that holds only keys and values. Any other stays."""
    kind = type(layer)
    if kind in (cache_utils.DynamicLayer, cache_utils.DynamicSlidingWindowLayer):
        return DynamicInt8Layer(getattr(layer, "sliding_window", None))
    if max_cache_len is not None and kind in (cache_utils.StaticLayer, cache_utils.StaticSlidingWindowLayer):
        rows = layer.max_cache_len
        return RingInt8Layer(max_cache_len, window=rows) if rows < max_cache_len else StaticInt8Layer(max_cache_len)
    return layer


def use_int8_cache(model: Module, enabled: bool = True) -> None:
    """Has `generate`, and so `pipeline`, make an `Int8Cache` where it would make a dynamic or a static cache.

    The model must have attn_implementation="ferrokern_int8". Other models of its class are not touched.
    """
    modules = model.modules() if isinstance(model, Module) else ()
    # An adapter or torch.compile may have wrapped the model whose `generate` runs.
    generator: Any = next((module for module in modules if hasattr(type(module), _HOOK)), None)
    if generator is None or generator.config.is_encoder_decoder:
        raise TypeError(f"model is {type(model).__name__}, but must be a decoder-only model that can generate")
    if enabled:
        Int8Cache(generator.config)  # A model that cannot have one is refused now, and not at its first call.
        setattr(generator, _HOOK, partial(prepare_cache, generator))
    else:
        vars(generator).pop(_HOOK, None)


def prepare_cache(
    model: Any, generation_config: Any, model_kwargs: dict[str, Any], /, *rest: Any, **options: Any
) -> Any:
    """Lets the model choose and size its cache, and then swaps ours in. Pickles of a model name this function."""
    given = {name for name, value in model_kwargs.items() if value is not None}
    result = getattr(type(model), _HOOK)(model, generation_config, model_kwargs, *rest, **options)
    if model.config.get_text_config(decoder=True)._attn_implementation == NAME:
        for name, cache in model_kwargs.items():
            if name not in given and type(cache) in (DynamicCache, StaticCache) and not cache.offloading:
                model_kwargs[name] = _like(cache, model, generation_config.is_assistant)
    return result


def _like(floats: Any, model: Any, records_past: bool) -> Int8Cache:
    """An int8 cache in the state of the empty one that `generate` has made."""
    cache = Int8Cache(model.config, model._previous_max_cache_length if isinstance(floats, StaticCache) else None)
    for index, (ours, theirs) in enumerate(zip(cache.layers, floats.layers, strict=True)):
        if not isinstance(ours, Int8Layer):
            cache.layers[index] = theirs
        elif theirs.is_initialized:  # A compiled prefill needs the buffers beforehand.
            ours.lazy_initialization(theirs.keys, theirs.values)
        elif records_past and isinstance(ours, DynamicInt8Layer):
            ours.activate_past_recording()
    return cache
