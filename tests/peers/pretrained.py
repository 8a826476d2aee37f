"""The zoo must compute what timm, transformers and torchvision do, from the files that they save.

Arguments choose some of the checks or models. `hub` adds published weights, which it downloads.
"""

import copy
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import safetensors.torch
import timm
import torch
import torchvision
import transformers
from PIL import Image

# Relative to the largest output, or to the largest gradient of a tensor.
TOLERANCE, GRADIENT_TOLERANCE = 1e-4, 1e-3

SCRIPT = Path(__file__).with_suffix(".lua")

SMALL_VIT = {"depth": 2, "img_size": 64}
DYNAMIC = {"depth": 2, "dynamic_img_size": True}

# Each is a name, the arguments that make it, and the height and width of its input. A name with a
# star also has its gradients, its exports and its model file checked.
TIMM: list[tuple[str, dict[str, Any], tuple[int, int]]] = [
    ("resnet18*", {"drop_rate": 0.2, "drop_path_rate": 0.1}, (64, 64)),
    ("resnet18", {"in_chans": 1, "num_classes": 0, "global_pool": "avgmax"}, (64, 64)),
    ("resnet10t", {"act_layer": "silu", "global_pool": "max"}, (70, 61)),
    ("resnet50d", {}, (70, 61)),
    ("wide_resnet50_2", {"layers": [1, 1, 1, 1]}, (64, 64)),
    ("resnext50d_32x4d", {"layers": [1, 1, 1, 1]}, (64, 64)),
    ("senet154", {"layers": [1, 1, 1, 1]}, (64, 64)),
    ("seresnext26t_32x4d", {}, (64, 64)),
    ("ecaresnet26t", {}, (64, 64)),
    ("ecaresnet26t*", {"act_layer": "silu"}, (64, 64)),  # with ReLUs, no input is clear of kinks
    ("resnetrs50", {}, (64, 64)),
    ("resnetaa50d", {}, (64, 64)),
    ("regnetx_002", {}, (64, 64)),
    ("regnety_002*", {}, (64, 64)),
    ("regnetz_040_h", {}, (64, 64)),
    ("regnetv_064", {}, (70, 61)),
    ("convnext_tiny", {}, (64, 64)),
    ("convnext_atto_ols", {}, (64, 64)),
    ("convnext_tiny_hnf", {"depths": [1, 1, 1, 1]}, (64, 64)),
    ("convnext_large_mlp", {"depths": [1, 1, 1, 1]}, (64, 64)),
    ("convnext_zepto_rms_ols*", {}, (64, 64)),
    ("convnextv2_atto*", {}, (64, 64)),
    ("convnextv2_tiny", {"depths": [1, 1, 1, 1]}, (64, 64)),
    ("efficientnet_b0", {}, (64, 64)),
    ("tf_efficientnet_b1*", {}, (70, 61)),
    ("tf_efficientnet_lite1", {}, (64, 64)),
    ("tf_efficientnet_em", {}, (64, 64)),
    ("tf_efficientnetv2_b0*", {}, (70, 61)),
    ("efficientnetv2_rw_s", {}, (64, 64)),
    ("tinynet_e", {}, (64, 64)),
    ("mobilenetv1_100h", {}, (64, 64)),
    ("mobilenetv2_110d", {}, (64, 64)),
    ("mnasnet_100", {}, (64, 64)),
    ("semnasnet_075", {}, (64, 64)),
    ("mobilenetv3_large_100", {}, (64, 64)),
    ("tf_mobilenetv3_small_075", {}, (70, 61)),
    ("tf_mobilenetv3_large_minimal_100", {}, (64, 64)),
    ("mobilenetv4_conv_small*", {}, (64, 64)),
    ("mobilenetv4_conv_blur_medium", {}, (70, 61)),
    ("mobilenetv4_conv_aa_large", {}, (64, 64)),
    ("mobilenetv4_hybrid_medium*", {"act_layer": "silu"}, (96, 64)),
    ("mobilenetv4_hybrid_large", {}, (64, 64)),
    ("densenet121", {}, (64, 64)),
    ("vgg11_bn", {}, (224, 224)),
    ("vit_tiny_patch16_224*", DYNAMIC, (96, 320)),
    ("vit_tiny_patch16_224", SMALL_VIT | {"global_pool": "avgmax"}, (64, 64)),
    ("deit_tiny_distilled_patch16_224*", SMALL_VIT, (64, 64)),
    ("deit3_small_patch16_224", SMALL_VIT, (64, 64)),
    ("vit_small_patch14_reg4_dinov2*", DYNAMIC, (56, 70)),
    ("vit_giant_patch14_dinov2", {"depth": 1, "img_size": 56}, (56, 56)),
    ("vit_base_patch32_clip_quickgelu_224", SMALL_VIT, (64, 64)),
    ("vit_base_patch32_siglip_256*", SMALL_VIT, (64, 64)),
    ("vit_base_patch16_siglip_gap_224", SMALL_VIT, (64, 64)),
    ("vit_wee_patch16_reg1_gap_256", SMALL_VIT, (64, 64)),
    ("aimv2_large_patch14_224", {"depth": 1, "img_size": 56}, (56, 56)),
    ("swin_tiny_patch4_window7_224*", {"depths": [2, 2, 2, 2]}, (224, 224)),
    ("swin_tiny_patch4_window7_224*", {"depths": [2, 2, 2, 2], "img_size": (100, 72)}, (100, 72)),
    ("swin_s3_tiny_224", {"depths": [2, 2, 2, 2]}, (224, 224)),
]

TINY = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 64}
STAGES = {"depths": [1, 2, 1, 1], "hidden_sizes": [16, 32, 64, 128]}

# Each is a class, its config, and the side of its input.
TRANSFORMERS: list[tuple[str, dict[str, Any], int]] = [
    ("ViTForImageClassification", TINY | {"intermediate_size": 70, "hidden_act": "gelu_new"}, 64),
    ("ViTModel", TINY | {"qkv_bias": False}, 64),
    ("DeiTForImageClassification", TINY, 64),
    ("DeiTForImageClassificationWithTeacher", TINY, 64),
    ("Dinov2Model", TINY | {"use_swiglu_ffn": True}, 42),
    ("Dinov2ForImageClassification", TINY, 84),
    ("Dinov2WithRegistersForImageClassification", TINY, 48),
    ("CLIPVisionModelWithProjection", TINY, 64),
    ("SiglipVisionModel", TINY, 64),
    ("SiglipForImageClassification", {"vision_config": TINY}, 64),
    ("RegNetForImageClassification", STAGES | {"groups_width": 8}, 64),
    ("RegNetForImageClassification", STAGES | {"groups_width": 32, "layer_type": "x"}, 64),
    ("ResNetForImageClassification", STAGES | {"embedding_size": 8}, 64),
    ("ResNetForImageClassification", STAGES | {"layer_type": "basic"}, 64),
    ("ConvNextForImageClassification", STAGES, 64),
    ("ConvNextV2ForImageClassification", STAGES, 64),
    ("SwinForImageClassification", {"embed_dim": 12, "depths": [2, 2, 2, 2]}, 256),
]

# Each is a name there, the side of its input, and the zoo's name if its tensors do not tell that.
TORCHVISION: list[tuple[str, int, str | None]] = [
    ("resnet50", 64, None),
    ("densenet121", 64, None),
    ("vgg11", 224, None),
    ("mobilenet_v2", 64, None),
    ("mobilenet_v3_small", 64, None),
    ("mobilenet_v3_large", 64, "mobilenetv3_large_100"),
    ("efficientnet_b1", 64, None),
    ("efficientnet_v2_s", 64, None),
    ("regnet_x_400mf", 64, None),
    ("regnet_y_800mf", 64, None),
    ("convnext_tiny", 64, None),
    ("vit_b_32", 224, None),
    ("swin_t", 256, None),
]

HUB = """google/vit-base-patch16-224 facebook/dinov2-small microsoft/resnet-50
timm/vit_small_patch16_224.augreg_in21k_ft_in1k timm/convnext_tiny.fb_in22k_ft_in1k
timm/efficientnet_b0.ra_in1k timm/mobilenetv3_large_100.ra_in1k
timm/mobilenetv4_conv_small.e2400_r224_in1k timm/tf_efficientnetv2_s.in21k_ft_in1k"""

MEANS = {"imagenet": 0.485, "symmetric": 0.5, "unit": 0.0, "clip": 0.48145466}

Errors = dict[str, float]


def dnnlua(*arguments: Any) -> str:
    command = [os.environ["DNNLUA"], "--cpu", SCRIPT, *arguments]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    return result.stdout


def check_names(_: Path) -> Errors:
    """Every name has timm's tensors, and the size and colours of one of timm's weights for it."""
    published, known, wrong = timm.list_pretrained(), set(), []
    for line in dnnlua("names").splitlines():
        own = json.loads(line)
        name = own["name"]
        if name == "cifar10_convnet":
            continue
        with torch.device("meta"):
            tensors = timm.create_model(name, num_classes=1000).state_dict()
        shapes = {key: list(t.shape) for key, t in tensors.items() if "num_batches" not in key}
        if own["shapes"] != shapes:
            wrong.append(f"{name} has other tensors")
        tags = [timm.get_pretrained_cfg(tag) for tag in published if tag.split(".")[0] == name]
        inputs = {(tag.input_size[1], tag.mean[0]) for tag in tags}
        if tags and (own["size"][1], MEANS[own["colours"]]) not in inputs:
            wrong.append(f"{name} takes {inputs}")
        known.add(name)
    count = sum(tag.split(".")[0] in known for tag in published)
    print(f"{len(known)} architectures, for {count} of timm's {len(published)} pretrained names")
    assert not wrong, "\n".join(wrong)
    return {}


def scrambled(model: Any, x: torch.Tensor) -> Any:
    """Gives every tensor numbers that show if it is misplaced, and batch norms true statistics."""
    with torch.no_grad():
        for name, tensor in model.named_parameters():
            if any(word in name for word in ("token", "bias", "pos")):
                tensor.normal_(0, 0.2)
            elif tensor.squeeze().dim() == 1:
                tensor.uniform_(0.3, 0.8)
            elif name.endswith("conv3.weight"):
                tensor.mul_(0.25)  # or a deep net of these branches blows up rounding
            elif tensor.dim() == 2:
                tensor.normal_(0, tensor.shape[1] ** -0.5)
        for layer in model.eval().modules():
            if isinstance(layer, torch.nn.BatchNorm2d):
                layer.train().momentum = 1
        if any(layer.training for layer in model.modules()):
            model(torch.randn(8, *x.shape[1:]))
    return model.eval()


def clear_of_kinks(model: Any, x: torch.Tensor) -> torch.Tensor:
    """Draws an input that puts no ReLU so near 0 that a CPU's rounding decides its gradient."""
    margins: list[float] = []

    def note(_: Any, inputs: tuple[torch.Tensor]) -> None:
        margins.append((inputs[0].abs().min() / inputs[0].std()).item())

    watched = copy.deepcopy(model).requires_grad_(False)
    for layer in watched.modules():
        if isinstance(layer, torch.nn.ReLU):
            layer.register_forward_pre_hook(note)
    for _ in range(1000):
        margins.clear()
        watched(x)
        if all(margin > 1e-5 for margin in margins):
            return x
        x = torch.randn_like(x)
    raise AssertionError("every input puts a ReLU near 0; use a smaller net or a smooth activation")


def difference(got: Any, wanted: Any, floor: float = 0) -> float:
    got, wanted = np.asarray(got), np.asarray(wanted)
    assert got.shape == wanted.shape, (got.shape, wanted.shape)
    return float(np.abs(got - wanted).max() / max(np.abs(wanted).max(), floor))


def compare(folder: Path, forward: Callable[[Any], Any], x: torch.Tensor, *model: Any) -> Errors:
    np.save(folder / "input.npy", x)
    dnnlua(folder, *model)
    with torch.no_grad():
        return {"logits": difference(np.load(folder / "output.npy"), forward(x))}


def compare_more(folder: Path, model: Any, x: torch.Tensor) -> Errors:
    y = model(x)
    (y**2).mean().backward()
    own = safetensors.torch.load_file(folder / "gradients.safetensors")
    wanted = {name: tensor.grad for name, tensor in model.named_parameters()}
    floor = 1e-3 * max(grad.abs().max().item() for grad in wanted.values())  # some are truly 0
    back = timm.create_model(f"local-dir:{folder}/back", pretrained=True).eval()
    session = onnxruntime.InferenceSession(folder / "onnx/net.onnx")
    return {
        "gradients": max(difference(own[name], grad, floor) for name, grad in wanted.items()),
        "ONNX": difference(session.run(None, {"input": x[:1].numpy()})[0], y[:1].detach()),
        "model file": difference(np.load(folder / "stored.npy"), y.detach()),
        "back in timm": difference(back(x).detach(), y.detach()),
    }


def check_timm(folder: Path, name: str, arguments: dict[str, Any], size: tuple[int, int]) -> Errors:
    x = torch.randn(2, arguments.get("in_chans", 3), *size)
    model = scrambled(timm.create_model(name.strip("*"), **{"num_classes": 10} | arguments), x)
    rates = {key: rate for key, rate in arguments.items() if key.endswith("_rate")}
    timm.models._hub.save_for_hf(model, folder, model_args=rates, safe_serialization="*" in name)
    if "*" not in name:
        return compare(folder, model, x, folder)
    (folder / "thorough").touch()
    x = clear_of_kinks(model, x)
    return compare(folder, model, x, folder) | compare_more(folder, model, x)


def result_of(output: Any, is_pooled: bool = False) -> Any:
    for name in ("logits", "image_embeds"):
        if name in output:
            return output[name]
    return output.pooler_output if is_pooled else output.last_hidden_state[:, 0]


def check_transformers(folder: Path, name: str, config: dict[str, Any], side: int) -> Errors:
    kind, x = getattr(transformers, name), torch.randn(2, 3, side, side)
    model = scrambled(kind(kind.config_class(**config)), x)
    model.save_pretrained(folder, max_shard_size="300KB")
    return compare(folder, lambda x: result_of(model(x), "Siglip" in name), x, folder)


def check_torchvision(folder: Path, name: str, side: int, zoo_name: str | None) -> Errors:
    x, path = torch.randn(2, 3, side, side), folder / "weights.pth"
    model = scrambled(torchvision.models.get_model(name, num_classes=10), x)
    tensors = model.to(memory_format=torch.channels_last).state_dict()
    torch.save(tensors, path, _use_new_zipfile_serialization=name != "densenet121")
    return compare(folder, model, x, *filter(None, [zoo_name, path]))


def check_hub(folder: Path, name: str) -> Errors:
    noise = np.random.default_rng(1).integers(0, 256, (30, 41, 3), np.uint8)
    photo = Image.fromarray(noise).resize((501, 376), Image.Resampling.BICUBIC)
    (folder / "photos/a").mkdir(parents=True)
    photo.save(folder / "photos/a/photo.png")
    if name.startswith("timm/"):
        model = forward = timm.create_model(f"hf-hub:{name}", pretrained=True).eval()
        x = timm.data.create_transform(**timm.data.resolve_model_data_config(model))(photo)[None]
    else:
        config = transformers.AutoConfig.from_pretrained(name)
        model = getattr(transformers, config.architectures[0]).from_pretrained(name).eval()
        processor = transformers.AutoImageProcessor.from_pretrained(name, backend="pil")
        x = processor(photo, return_tensors="pt").pixel_values

        def forward(x: torch.Tensor) -> Any:
            return result_of(model(x))

    errors = compare(folder, forward, x, name)
    pixels = difference(np.load(folder / "pixels.npy"), x)
    assert pixels < 0.02, f"the input differs by {pixels}"  # two levels of 255
    return errors


def checks() -> Iterator[tuple[str, Callable[..., Errors], tuple[Any, ...]]]:
    yield "names", check_names, ()
    yield from ((f"timm {case[0]}", check_timm, case) for case in TIMM)
    yield from ((f"transformers {case[0]}", check_transformers, case) for case in TRANSFORMERS)
    yield from ((f"torchvision {case[0]}", check_torchvision, case) for case in TORCHVISION)
    if "hub" in sys.argv:
        yield from ((f"hub {name}", check_hub, (name,)) for name in HUB.split())


def main() -> None:
    transformers.logging.disable_progress_bar()
    failures = 0
    for title, check, arguments in checks():
        if sys.argv[1:] and not any(word in title for word in sys.argv[1:]):
            continue
        torch.manual_seed(1)
        with tempfile.TemporaryDirectory() as folder:
            try:
                errors = check(Path(folder), *arguments)
            except AssertionError as problem:
                print(f"{title}: FAILED {problem}", flush=True)
                failures += 1
                continue
        limits = {"gradients": GRADIENT_TOLERANCE}
        fails = any(not error <= limits.get(what, TOLERANCE) for what, error in errors.items())
        words = ", ".join(f"{what} {error:.1e}" for what, error in errors.items())
        print(f"{title}: {words}" + (" FAILED" if fails else ""), flush=True)
        failures += fails
    sys.exit(1 if failures else 0)


if __name__ == "__main__":
    main()
