"""`bbp.bypassed`, against models that really lack the blocks."""

import copy
import threading
from concurrent.futures import ThreadPoolExecutor

import own_models
import plain
import pytest
import torch
from families import FAMILIES
from tiny import tiny_model

import bbp

IDS = torch.tensor([[5, 9, 2, 7, 30, 11]])


def without(model, numbers, part):
    """A copy in which the last projections of these blocks, or of one part of them, are zero."""
    model = copy.deepcopy(model)
    names = {"attention": ("o_proj", "attention.dense"), "mlp": ("down_proj", "dense_4h_to_h")}
    for number in numbers:
        for name, layer in plain.blocks_of(model)[number].named_modules():
            if name.endswith(names[part] if part else sum(names.values(), ())):
                for weight in layer.parameters():
                    torch.nn.init.zeros_(weight)
    return model


@pytest.mark.parametrize("part", [None, "attention", "mlp"])
@pytest.mark.parametrize("family", ["OLMo-3", "GPT-NeoX (Pythia)"])
def test_generation_with_a_cache_equals_that_of_a_model_without_the_updates(family, part):
    model = tiny_model(FAMILIES[family].model_type, **FAMILIES[family].settings)

    def logits(model, use_cache):
        options = {"max_new_tokens": 6, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
        return torch.stack(model.generate(IDS, use_cache=use_cache, **options).logits)

    intact = logits(model, True)
    with bbp.bypassed(model, range(2), part=part):
        skipped = logits(model, True)
    torch.testing.assert_close(skipped, logits(without(model, [0, 1], part), False), rtol=1e-3, atol=1e-4)
    assert not torch.allclose(skipped, intact, atol=0.01)
    assert torch.equal(logits(model, True), intact)


def test_it_is_undone_after_an_exception_and_reaches_a_compiled_model():
    model = own_models.GPT().eval()
    compiled = torch.compile(model, backend="eager")
    intact = compiled(IDS)
    with pytest.raises(KeyError), bbp.bypassed(compiled, 2):
        skipped = compiled(IDS)
        raise KeyError
    assert torch.equal(compiled(IDS), intact)
    model.skip = 2
    assert torch.equal(model(IDS), skipped)


@pytest.mark.parametrize(
    ("numbers", "part", "message"),
    [([5], None, "no block 5"), ([-1], None, "no block -1"), ("1", None, "numbers takes"), ([1], "attn", "part is")],
)
def test_wrong_arguments_are_refused(numbers, part, message):
    with pytest.raises(bbp.BbpError, match=message), bbp.bypassed(own_models.GPT(), numbers, part=part):
        pass


def test_part_of_a_post_norm_block_is_refused():
    model = tiny_model("opt", do_layer_norm_before=False, ffn_dim=32, word_embed_proj_dim=32)
    with pytest.raises(bbp.BbpError, match="not its input plus"), bbp.bypassed(model, [1], part="mlp"):
        pass


def test_threads_inside_one_block_keep_their_own_inputs():
    model, both = tiny_model(), threading.Barrier(2, timeout=20)
    inputs = torch.arange(48).view(2, 1, 24)

    def logits(ids):
        return model(ids).logits.detach()

    def meet(*_):
        both.wait()

    with bbp.bypassed(model, 2):
        alone = list(map(logits, inputs))
        with model.model.layers[2].mlp.register_forward_hook(meet), ThreadPoolExecutor(2) as pool:
            assert all(map(torch.equal, pool.map(logits, inputs), alone))


def test_another_thread_cannot_skip_other_blocks_of_the_same_model_meanwhile():
    model = tiny_model()

    def skip(block):
        with bbp.bypassed(model, block):
            return True

    with ThreadPoolExecutor(1) as pool:
        with bbp.bypassed(model, 2):
            assert skip(3)
            with pytest.raises(bbp.BbpError, match="in another thread"):
                pool.submit(skip, 1).result()
        assert pool.submit(skip, 1).result()
