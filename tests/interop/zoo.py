"""Small models of the libraries that `accelerate` knows, each with the shape of its input."""

import diffusers
import timm
import torch
import torchvision
import transformers
from models import monai_networks
from torch import nn


class Called(nn.Module):
    """Gives a model one float input and one output."""

    def __init__(self, model, call):
        super().__init__()
        self.model, self.call = model, call

    def forward(self, x):
        return self.call(self.model, x)


def first_output(model, x):
    return model(x)[0]


def from_embeddings(model, x):
    return model(inputs_embeds=x)[0]


def from_sound(model, x):
    return model(x.detach())[0]


def denoised(model, x):
    return model(x, 7, x.new_ones(len(x), 3, 16)).sample


def reconstructed(model, x):
    return model(x).sample


def hugging_face(name, call, **config):
    model = getattr(transformers, f"{name}Model")(getattr(transformers, f"{name}Config")(**config))
    return Called(model, call)


def small_vit():
    model = torchvision.models.VisionTransformer(64, 16, 2, 2, 32, 48, num_classes=10)
    # The head starts as zeros, which would hide all before it.
    nn.init.normal_(model.heads.head.weight)
    return model


TEXT = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "vocab_size": 50,
}
IMAGE = (4, 3, 64, 64)

ZOO = {
    "torchvision resnet18": (torchvision.models.resnet18, IMAGE),
    "torchvision frozen resnet": (
        lambda: torchvision.models.ResNet(
            torchvision.models.resnet.Bottleneck,
            [1] * 4,
            norm_layer=torchvision.ops.FrozenBatchNorm2d,
        ),
        IMAGE,
    ),
    "torchvision regnet": (torchvision.models.regnet_y_400mf, IMAGE),
    "torchvision densenet": (lambda: torchvision.models.DenseNet(8, (2, 2), 16), IMAGE),
    "torchvision convnext": (torchvision.models.convnext_tiny, (2, 3, 32, 32)),
    "torchvision vit": (small_vit, IMAGE),
    "timm resnet": (lambda: timm.create_model("resnet14t", zero_init_last=False), IMAGE),
    "timm efficientnet": (lambda: timm.create_model("test_efficientnet"), IMAGE),
    "timm efficientnet_gn": (lambda: timm.create_model("test_efficientnet_gn"), IMAGE),
    "timm convnext": (lambda: timm.create_model("test_convnext", ls_init_value=1.0), IMAGE),
    "timm vit": (lambda: timm.create_model("test_vit", img_size=64), IMAGE),
    "diffusers vae": (
        lambda: Called(
            diffusers.AutoencoderKL(
                down_block_types=("DownEncoderBlock2D",) * 2,
                up_block_types=("UpDecoderBlock2D",) * 2,
                block_out_channels=(32, 64),
            ),
            reconstructed,
        ),
        (2, 3, 16, 16),
    ),
    "diffusers unet": (
        lambda: Called(
            diffusers.UNet2DConditionModel(
                down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
                up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
                block_out_channels=(32, 64),
                layers_per_block=1,
                cross_attention_dim=16,
            ),
            denoised,
        ),
        (2, 4, 16, 16),
    ),
    "diffusers wan": (
        lambda: Called(
            diffusers.AutoencoderKLWan(8, z_dim=4, dim_mult=[1, 1, 1, 1], num_res_blocks=1),
            reconstructed,
        ),
        (1, 3, 5, 16, 16),
    ),
    "monai dynunet": (
        lambda: monai_networks().DynUNet(
            3, 1, 2, [3] * 3, [1, 2, 2], [2, 2], [8] * 3, res_block=True
        ),
        (2, 1, 16, 16, 16),
    ),
    "monai unet": (
        lambda: monai_networks().UNet(2, 3, 2, (8, 16, 32), (2, 2), act="relu", norm="batch"),
        IMAGE,
    ),
    "monai segresnet": (lambda: monai_networks().SegResNet(), (2, 1, 16, 16, 16)),
    "transformers llama": (lambda: hugging_face("Llama", from_embeddings, **TEXT), (2, 5, 32)),
    "transformers gemma": (
        lambda: hugging_face("Gemma", from_embeddings, num_key_value_heads=2, **TEXT),
        (2, 5, 32),
    ),
    "transformers gpt2": (
        lambda: hugging_face("GPT2", from_embeddings, n_embd=32, n_layer=2, n_head=2),
        (2, 5, 32),
    ),
    "transformers bert": (lambda: hugging_face("Bert", from_embeddings, **TEXT), (2, 5, 32)),
    "transformers t5": (
        lambda: Called(
            transformers.T5EncoderModel(transformers.T5Config(d_model=32, d_ff=48, num_layers=2)),
            from_embeddings,
        ),
        (2, 5, 32),
    ),
    "transformers resnet": (
        lambda: hugging_face("ResNet", first_output, hidden_sizes=[32, 64], depths=[1, 2]),
        IMAGE,
    ),
    "transformers convnext": (
        lambda: hugging_face(
            "ConvNext", first_output, hidden_sizes=[16, 32], depths=[1, 1], num_stages=2
        ),
        IMAGE,
    ),
    "transformers wav2vec2": (
        lambda: hugging_face("Wav2Vec2", from_sound, mask_time_prob=0.0, layerdrop=0.0, **TEXT),
        (2, 4000),
    ),
}


def build(name, device="cpu"):
    make, shape = ZOO[name]
    torch.manual_seed(0)
    model = make()
    # Ones and zeros would hide a weight or a bias that is mislaid.
    for parameter in model.parameters():
        if parameter.squeeze().dim() == 1:
            parameter.data += 0.1 * torch.randn_like(parameter)
    return model.to(device), torch.randn(shape, device=device)
