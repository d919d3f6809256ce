"""Chooses a backbone and gives it its first weights."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Annotated, Any, Self, TypeAlias

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from cflat_jax.backends.base import Backend
from cflat_jax.backends.layers import CompilerOptions, Precision
from cflat_jax.errors import ExperimentError, trusting
from cflat_jax.models.identity import Identity
from cflat_jax.models.own import OwnBackbone, is_own
from cflat_jax.models.pretrained import resnet as resnet_checkpoints
from cflat_jax.models.pretrained import vit as vit_checkpoints
from cflat_jax.models.pretrained.files import names_checkpoint
from cflat_jax.models.pretrained.preprocessing import IMAGENET_MEAN, IMAGENET_STD, Preprocessing
from cflat_jax.models.pretrained.weights_file import WeightsFile
from cflat_jax.models.resnet import RESNETS, ResNet, Stem
from cflat_jax.models.vit import VITS, ViT
from cflat_jax.optim.core.branching import is_traced
from cflat_jax.options import Options, PathOrName, Trait, or_object
from cflat_jax.wording import did_you_mean

Backbone: TypeAlias = ResNet | ViT | Identity | OwnBackbone
Variables: TypeAlias = dict[str, Any]
Shape: TypeAlias = tuple[int, ...]
"""Of one input: (side, side, 3), or (features,)."""
BUILT_IN: dict[str, ResNet | ViT | Identity] = {**RESNETS, **VITS, "identity": Identity()}
_KINDS = {"resnet": ResNet, "vit": ViT, "identity": Identity}


class BackboneOptions(Options):
    backbone: Annotated[PathOrName, or_object(is_own), Trait.OF_THE_MODEL]
    """The network that turns images into features. For pretrained weights, give a Hugging Face NAME
    or NAME@REVISION, or a safetensors file or its folder. These start from random weights: resnet8,
    resnet20, resnet32, resnet18, resnet18-narrow, resnet34, vit-micro, vit-tiny, vit-small,
    vit-base and vit-large. For vectors, give identity. Default: by method and data."""
    stem: Annotated[Stem | None, Trait.OF_THE_MODEL] = None
    """The first layers of a built-in ResNet. cifar keeps the resolution, and imagenet divides it by
    4. Default: imagenet for an image size above 64, and otherwise cifar."""
    precision: Precision = "pytorch"
    """The precision on a GPU or TPU. As in PyTorch, pytorch takes TF32 for convolutions and float32
    for matrix products. float32 and tf32 hold for both, and bfloat16 for the backbone on any
    device. Default: pytorch, but float32 with a --rho below 0.05."""
    split_weights: Annotated[bool | None, Trait.FREE] = None
    """Share out the weights and the optimizer's state among a host's devices, rather than give
    each a copy. Default: if they take more than a thirtieth of a device's memory, or a third
    if they are frozen."""


@dataclasses.dataclass(frozen=True)
class Pretrained:
    variables: Variables
    sha256: str
    preprocessing: Preprocessing = Preprocessing({}, {})  # noqa: RUF009  It is never changed.
    doubt: str | None = None
    """A warning, if it does not state its architecture or its preprocessing."""


@dataclasses.dataclass(frozen=True)
class BackboneSource:
    module: Backbone
    pretrained: Pretrained | None = None

    @property
    def is_random(self) -> bool:
        return self.pretrained is None and isinstance(self.module, ResNet | ViT)

    def sized(self, options: BackboneOptions, shape: Shape, backend: Backend) -> Self:
        """Applies the options that could only be settled after opening the backbone."""
        module = self.module
        is_half = options.precision == "bfloat16"
        if isinstance(module, Identity):
            return dataclasses.replace(self, module=Identity(math.prod(shape)))
        if not isinstance(module, OwnBackbone):
            stem: dict[str, Any] = {"stem": options.stem} if options.stem else {}
            dtype = "bfloat16" if is_half else "float32"
            module = module.clone(dtype=dtype, layers=backend.layers, **stem)
            return dataclasses.replace(self, module=module)
        if is_half:
            raise ExperimentError("bfloat16 is for built-in backbones. Set your module's dtype.")
        return dataclasses.replace(self, module=module.sized(shape, backend.layers))

    def weight_bytes(self, shape: Shape) -> int:
        variables = initial_variables.eval_shape(self.module, jax.random.key(0), shape)
        return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(variables))

    def first_variables(self, key: jax.Array, shape: Shape) -> Variables:
        if self.pretrained is None:
            return initial_variables(self.module, key, shape)
        variables = jax.tree.map(lambda leaf: leaf, self.pretrained.variables)  # New dictionaries.
        if isinstance(self.module, ViT):
            embedding = variables["params"]["embedding"]
            grid = shape[0] // self.module.patch_size
            embedding["positions"] = vit_checkpoints.resize_positions(embedding["positions"], grid)
        return jax.device_put(variables)


def open_backbone(name: object) -> BackboneSource:
    if not isinstance(name, str):
        return BackboneSource(OwnBackbone.of(name))
    if name in BUILT_IN:
        return BackboneSource(BUILT_IN[name])
    if not names_checkpoint(name):
        raise ExperimentError(
            f"There is no --backbone {name!r}.{did_you_mean(name, BUILT_IN)} Choose one of "
            f"{', '.join(BUILT_IN)}, a Hugging Face name or a safetensors file."
        )
    checkpoint = WeightsFile.open(name)
    module: ResNet | ViT
    usual = IMAGENET_MEAN, IMAGENET_STD
    if vit_names := vit_checkpoints.naming_of(checkpoint):
        module, variables = vit_checkpoints.load_vit(checkpoint, vit_names)
        form = f"ViT with {module.depth} blocks and {module.heads} heads"
        if not module.layer_scale:  # Google's ViTs take [-1, 1]; DINOv2 takes ImageNet's scaling.
            usual = (0.5, 0.5, 0.5), (0.5, 0.5, 0.5)
    elif resnet_names := resnet_checkpoints.naming_of(checkpoint):
        module, variables = resnet_checkpoints.load_resnet(checkpoint, resnet_names)
        form = f"ResNet with stages of {module.depths} blocks"
    else:
        raise checkpoint.error("it is no ViT, DINOv2 or ResNet in timm's or transformers' naming")
    checkpoint.refuse_surplus(module.feature_size)
    preprocessing = checkpoint.preprocessing(*usual)
    doubt = None
    if not checkpoint.names_its_architecture:
        doubt = (
            f"No config.json says what {name} is. From its tensors it is taken for a plain "
            f"{form}; a variant with the same tensors would give other features."
        )
    elif not checkpoint.states_its_preprocessing:
        doubt = (
            f"No preprocessor_config.json was found for {name}, so its images are prepared as is "
            f"usual, with a mean of {usual[0]} and a deviation of {usual[1]}. If it has such a "
            "file, download that too."
        )
    return BackboneSource(module, Pretrained(variables, checkpoint.sha256, preprocessing, doubt))


def describe_backbone(module: Backbone) -> dict[str, Any] | None:
    """Returns the architecture as JSON, or None for a user's own."""
    for kind, own_type in _KINDS.items():
        if isinstance(module, own_type):
            names = {f.name for f in dataclasses.fields(module)} - {"parent", "name", "layers"}
            return {"kind": kind} | {name: getattr(module, name) for name in sorted(names)}
    return None


def rebuild_backbone(
    description: dict[str, Any] | None, own: object, shape: Shape, backend: Backend
) -> Backbone:
    if description is None:
        return OwnBackbone.of(own).sized(shape, backend.layers)
    fields: Any = {k: tuple(v) if isinstance(v, list) else v for k, v in description.items()}
    with trusting("the architecture in run.json"):
        module = _KINDS[fields.pop("kind")](**fields, layers=backend.layers)
        initial_variables.eval_shape(module, jax.random.key(0), shape)
    return module


@functools.partial(jax.jit, static_argnames=("backbone", "shape"))
def initial_variables(backbone: Backbone, key: jax.Array, shape: Shape) -> Variables:
    # The default generator takes seconds to compile for this many shapes; XLA's own does not.
    key = jax.random.wrap_key_data(jax.random.bits(key, (4,), jnp.uint32), impl="rbg")
    variables = backbone.init(key, jnp.zeros((1, *shape), jnp.float32))
    return {"params": {}} | dict(variables)


def features_of(backbone: Backbone, variables: Variables, images: ArrayLike) -> jax.Array:
    """Returns features in inference mode."""
    options = () if isinstance(backbone, OwnBackbone) else backbone.layers.compiler_options
    # JAX takes compiler options only for a whole program. Within another, even a constant's
    # negative is traced.
    if options and is_traced((variables, images, jnp.negative(0.0))):
        options = ()
    return _feature_program(options)(backbone, variables, images)


@functools.cache
def _feature_program(options: CompilerOptions) -> Callable[..., jax.Array]:
    def features(backbone: Backbone, variables: Variables, images: jax.Array) -> Any:
        return backbone.apply(variables, images)

    return jax.jit(features, static_argnums=0, compiler_options=dict(options))


def train_features(
    backbone: Backbone,
    params: Any,
    stats: Any,
    x: jax.Array,
    valid: jax.Array,
    key: jax.Array,
    *,
    train: bool = True,
    **options: Any,
) -> tuple[jax.Array, Any]:
    """Returns features in training mode, and the new BatchNorm statistics. `key` is for dropout."""
    variables = {"params": params, "batch_stats": stats}
    features, updated = backbone.apply(
        variables,
        x,
        train=train,
        valid=valid,
        mutable=["batch_stats"],
        rngs={"dropout": key},
        **options,
    )
    return features, updated.get("batch_stats", {})
