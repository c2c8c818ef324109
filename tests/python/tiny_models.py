"""Tiny models of well-known architectures. Importing it skips the tests if transformers is missing.

Each function gives the same model on the host, in eval mode, and the same inputs at every call.
"""

import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

VOCABULARY, WIDTH, HIDDEN, LAYERS, HEADS = 96, 32, 64, 3, 2
SIZES = {
    "hidden_size": WIDTH,
    "intermediate_size": HIDDEN,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": HEADS,
}
TOKENS = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}


def seeded(cls, config):
    """The noise tells loaded norms and biases from those that are only initialised."""
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.default_generator.manual_seed(0)
        model = cls(config).eval()
        for parameter in model.parameters():
            parameter += 0.02 * torch.randn_like(parameter)
    return model


def tokens(length):
    return torch.randint(3, VOCABULARY, (2, length), generator=torch.Generator().manual_seed(1))


def signal(*shape):
    return torch.randn(2, *shape, generator=torch.Generator().manual_seed(2))


def gpt2():
    config = transformers.GPT2Config(
        n_embd=WIDTH, n_layer=LAYERS, n_head=HEADS, n_positions=32, **TOKENS
    )
    return seeded(transformers.GPT2LMHeadModel, config), {"input_ids": tokens(8)}


def bert():
    config = transformers.BertConfig(max_position_embeddings=32, **SIZES, **TOKENS)
    return seeded(transformers.BertForMaskedLM, config), {"input_ids": tokens(8)}


def t5():
    config = transformers.T5Config(
        d_model=WIDTH,
        d_kv=WIDTH // HEADS,
        d_ff=HIDDEN,
        num_layers=LAYERS,
        num_heads=HEADS,
        decoder_start_token_id=0,
        **TOKENS,
    )
    inputs = {"input_ids": tokens(8), "decoder_input_ids": tokens(5)}
    return seeded(transformers.T5ForConditionalGeneration, config), inputs


def whisper():
    config = transformers.WhisperConfig(
        d_model=WIDTH,
        num_mel_bins=8,
        encoder_layers=LAYERS,
        decoder_layers=LAYERS,
        encoder_attention_heads=HEADS,
        decoder_attention_heads=HEADS,
        encoder_ffn_dim=HIDDEN,
        decoder_ffn_dim=HIDDEN,
        max_source_positions=16,
        max_target_positions=32,
        decoder_start_token_id=1,
        begin_suppress_tokens=None,
        **TOKENS,
    )
    inputs = {"input_features": signal(8, 32), "decoder_input_ids": tokens(5)}
    return seeded(transformers.WhisperForConditionalGeneration, config), inputs


def vit():
    config = transformers.ViTConfig(image_size=16, patch_size=4, num_labels=5, **SIZES)
    inputs = {"pixel_values": signal(3, 16, 16)}
    return seeded(transformers.ViTForImageClassification, config), inputs


def llama():
    config = transformers.LlamaConfig(
        num_key_value_heads=1, max_position_embeddings=32, **SIZES, **TOKENS
    )
    return seeded(transformers.LlamaForCausalLM, config), {"input_ids": tokens(8)}


ARCHITECTURES = {build.__name__: build for build in (gpt2, bert, t5, whisper, vit, llama)}
