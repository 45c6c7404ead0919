"""Accelerated models under the libraries that people use with them."""

import copy
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import fuselab.nn
from profiled import assert_same, launches

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("our_kernels")]
TINY = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4, "vocab_size": 99}


def test_ddp_fsdp2_and_dtensor_on_two_processes(tmp_path):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "GLOO_SOCKET_IFNAME": "lo"}
    program, store = Path(__file__).with_name("two_processes.py"), (tmp_path / "store").as_uri()
    ranks = [
        subprocess.Popen([sys.executable, program, rank, store], env=environment, stdout=subprocess.PIPE, text=True)
        for rank in "01"
    ]
    try:
        expected = "DDP 5\nFSDP2 5\nDTensor 0\nDTensor, enabled 5\n"
        assert [rank.communicate(timeout=200)[0] for rank in ranks] == [expected] * 2
        assert [rank.returncode for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()


def causal_model(kind, device):
    from transformers import AutoConfig, AutoModelForCausalLM

    return AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, is_decoder=True, **TINY)).to(device).eval()


def step(model, tokens):
    output = model(input_ids=tokens, labels=tokens)
    return output.logits, torch.autograd.grad(output.loss, [p for p in model.parameters() if p.requires_grad])


@pytest.mark.parametrize("kind", ["llama", "bert"])
def test_transformers_train_and_generate_alike(kind, device):
    plain, tokens = causal_model(kind, device), torch.randint(3, 99, (3, 11), device=device)
    ours = fuselab.nn.accelerate(copy.deepcopy(plain))
    assert_same(step(ours, tokens), step(plain, tokens))
    assert launches(lambda: step(ours, tokens)) == 3 * sum(type(layer) is nn.Linear for layer in plain.modules())
    assert torch.equal(*(model.generate(tokens, max_new_tokens=4, do_sample=False) for model in (ours, plain)))


def test_enable_reaches_gpt2s_conv1d(device):
    model, tokens = causal_model("gpt2", device), torch.randint(3, 99, (3, 11), device=device)
    expected = step(model, tokens)
    with fuselab.nn.enable():
        assert_same(step(model, tokens), expected)
        assert launches(lambda: step(model, tokens)) >= 3 * (4 * model.config.n_layer + 1)


@pytest.mark.parametrize("accelerated_first", [True, False])
def test_peft_adapts_trains_and_merges(device, accelerated_first):
    from peft import LoraConfig, get_peft_model

    def adapted(model):
        torch.manual_seed(1)
        return get_peft_model(model, LoraConfig(target_modules="all-linear", init_lora_weights=False))

    base, tokens = causal_model("llama", device), torch.randint(3, 99, (3, 11), device=device)
    plain = adapted(copy.deepcopy(base))
    ours = adapted(fuselab.nn.accelerate(base)) if accelerated_first else fuselab.nn.accelerate(adapted(base))
    assert_same(step(ours, tokens), step(plain, tokens))
    assert launches(lambda: ours(tokens)) >= 15
    assert_same(ours.merge_and_unload()(tokens).logits, plain(tokens).logits)


def test_peft_inside_a_fused_layer(x, no_grad):
    from peft import LoraConfig, inject_adapter_in_model

    layer = fuselab.nn.LinearSigmoidResidual(72, 40).to(x.device)
    before = layer(x)
    inject_adapter_in_model(LoraConfig(target_modules=["gemm"], init_lora_weights=False), layer)
    z = layer.gemm(x)
    assert_same(layer(x), z + 2 * z.sigmoid())
    assert not torch.allclose(layer(x), before, atol=1e-2)


def test_torchaos_quantised_weights(pair, x, no_grad):
    from torchao import quantization

    before = pair[0].eval()(x)
    for layer in pair:
        quantization.quantize_(layer.eval(), quantization.Int8WeightOnlyConfig())
    assert torch.equal(pair[1](x), pair[0](x)) and not torch.allclose(pair[0](x), before, atol=1e-4)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_quantize_dynamic_finds_the_layers_again_after_restore():
    model = fuselab.nn.restore(fuselab.nn.accelerate(nn.Sequential(nn.Linear(8, 8))))
    assert "quantized" in type(torch.ao.quantization.quantize_dynamic(model)[0]).__module__


@pytest.mark.parametrize(("fast_path", "count"), [(True, 0), (False, 2)])
def test_an_encoder_layers_feed_forward_is_reached_once_its_fast_path_is_off(x, fast_path, count, no_grad):
    plain = nn.TransformerEncoderLayer(72, 4, 96, batch_first=True, device=x.device).eval()
    ours = fuselab.nn.accelerate(copy.deepcopy(plain))
    torch.backends.mha.set_fastpath_enabled(fast_path)
    try:
        assert launches(lambda: ours(x[None])) == count
        assert_same(ours(x[None]), plain(x[None]))
    finally:
        torch.backends.mha.set_fastpath_enabled(True)
