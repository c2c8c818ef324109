"""Tiny seeded pipelines of diffusers. Importing it skips the tests if diffusers is missing."""

import pytest
from tiny_models import SIZES, TOKENS, torch, transformers

diffusers = pytest.importorskip("diffusers")
tokenizers = pytest.importorskip("tokenizers")


def seeded(cls, *args, **kwargs):
    """The noise tells loaded norms and biases from those that are only initialised."""
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.default_generator.manual_seed(0)
        model = cls(*args, **kwargs).eval()
        for parameter in model.parameters():
            parameter += 0.02 * torch.randn_like(parameter)
    return model


def tokenizer():
    words = {word: at for at, word in enumerate(["<pad>", "<s>", "</s>", "a", "red", "ship"])}
    splitter = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, unk_token="<pad>"))
    splitter.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=splitter, pad_token="<pad>", model_max_length=8
    )


def clip():
    return seeded(transformers.CLIPTextModel, transformers.CLIPTextConfig(**SIZES, **TOKENS))


def vae():
    sizes = {"block_out_channels": (32,), "norm_num_groups": 4, "latent_channels": 4}
    return seeded(diffusers.AutoencoderKL, **sizes, sample_size=16, shift_factor=0.1)


def flux():
    t5 = transformers.T5Config(d_model=32, d_kv=16, d_ff=64, num_layers=2, num_heads=2, **TOKENS)
    transformer = seeded(
        diffusers.FluxTransformer2DModel,
        in_channels=16,
        num_layers=2,
        num_single_layers=2,
        attention_head_dim=32,
        num_attention_heads=2,
        joint_attention_dim=32,
        pooled_projection_dim=32,
        axes_dims_rope=(8, 12, 12),
    )
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
    encoder = seeded(transformers.T5EncoderModel, t5)
    return diffusers.FluxPipeline(
        scheduler, vae(), clip(), tokenizer(), encoder, tokenizer(), transformer
    )


def stable_diffusion():
    unet = seeded(
        diffusers.UNet2DConditionModel,
        block_out_channels=(32, 64),
        layers_per_block=1,
        sample_size=16,
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
        cross_attention_dim=32,
    )
    scheduler = diffusers.DDIMScheduler(steps_offset=1, clip_sample=False)
    return diffusers.StableDiffusionPipeline(
        vae(), clip(), tokenizer(), unet, scheduler, None, None, requires_safety_checker=False
    )


def image(pipeline):
    pipeline.set_progress_bar_config(disable=True)
    options = {"max_sequence_length": 8} if isinstance(pipeline, diffusers.FluxPipeline) else {}
    options |= {"height": 8, "width": 8, "num_inference_steps": 2, "output_type": "pt"}
    result = pipeline("a red ship", generator=torch.Generator().manual_seed(0), **options).images
    assert result.isfinite().all()
    assert result.float().std() > 0.01
    return result


def sd3_transformer():
    sizes = {"attention_head_dim": 64, "num_attention_heads": 2, "caption_projection_dim": 128}
    sizes |= {"joint_attention_dim": 64, "pooled_projection_dim": 64, "pos_embed_max_size": 8}
    return seeded(diffusers.SD3Transformer2DModel, sample_size=8, num_layers=1, **sizes)


def sd3_original_weights():
    """Random ones, with the names and the fused matrices of Stability's and ComfyUI's files."""
    block = "joint_blocks.0"
    shapes = {
        "x_embedder.proj": (128, 16, 2, 2),
        "t_embedder.mlp.0": (128, 256),
        "t_embedder.mlp.2": (128, 128),
        "y_embedder.mlp.0": (128, 64),
        "y_embedder.mlp.2": (128, 128),
        "context_embedder": (128, 64),
        f"{block}.x_block.attn.qkv": (384, 128),
        f"{block}.x_block.attn.proj": (128, 128),
        f"{block}.x_block.adaLN_modulation.1": (768, 128),
        f"{block}.x_block.mlp.fc1": (512, 128),
        f"{block}.x_block.mlp.fc2": (128, 512),
        f"{block}.context_block.attn.qkv": (384, 128),
        f"{block}.context_block.adaLN_modulation.1": (256, 128),
        "final_layer.linear": (64, 128),
        "final_layer.adaLN_modulation.1": (256, 128),
    }
    shapes = {"pos_embed": (1, 64, 128)} | {
        f"{name}.{leaf}": x
        for name, shape in shapes.items()
        for leaf, x in (("weight", shape), ("bias", shape[:1]))
    }
    generator = torch.Generator().manual_seed(0)
    return {name: torch.randn(x, generator=generator).numpy() / 20 for name, x in shapes.items()}
