"""How a checkpoint wants its images prepared, as the options of a run that do the same."""

from typing import Annotated, Any, Literal, NamedTuple

import numpy as np
import pydantic

from cflat_jax.options import Count, Positive

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)
_KERNELS = {0: "nearest", 1: "lanczos", 2: "bilinear", 3: "bicubic", 4: "box", 5: "hamming"}
"""By Pillow's numbers."""
_CROPPING_CONVNEXT = 384
"""ConvNeXt's processor, which the ResNets of transformers use, crops below this size."""


def _for_each_colour(value: Any) -> Any:
    values = value if isinstance(value, list | tuple) else [value]
    return values * 3 if len(values) == 1 else values


def _sides(value: Any) -> Any:
    return {"side": value} if isinstance(value, int) else value


Means = Annotated[tuple[float, float, float], pydantic.BeforeValidator(_for_each_colour)]
Spreads = Annotated[tuple[Positive, Positive, Positive], pydantic.BeforeValidator(_for_each_colour)]
Size = Annotated[
    dict[Literal["side", "shortest_edge", "height", "width"], Count],
    pydantic.BeforeValidator(_sides),
]


class Preprocessing(NamedTuple):
    """Both fields are options by name."""

    scaling: dict[str, Any]
    geometry: dict[str, Any]
    """It has only what the checkpoint states."""


class ProcessorSettings(pydantic.BaseModel):
    """The preprocessor_config.json of transformers."""

    do_rescale: bool = True
    rescale_factor: Positive = 1 / 255
    rescale_offset: bool = False
    do_normalize: bool = True
    image_mean: Means | None = None
    image_std: Spreads | None = None
    do_resize: bool = True
    size: Size | None = None
    resample: Literal[0, 1, 2, 3, 4, 5] | None = None
    do_center_crop: bool | None = None
    crop_size: Size | None = None
    crop_pct: Positive | None = None
    do_flip_channel_order: Literal[False, None] = None
    do_pad: Literal[False, None] = None
    include_top: Literal[False, None] = None

    def preprocessing(self, usual_mean: Means, usual_std: Spreads) -> Preprocessing:
        mean = np.array(self.image_mean or usual_mean if self.do_normalize else [0.0] * 3)
        std = np.array(self.image_std or usual_std if self.do_normalize else [1.0] * 3)
        # Our mean and deviation are for pixels whose white is 1.
        white = round(255 * self.rescale_factor, 6) if self.do_rescale else 255
        offset = int(self.do_rescale and self.rescale_offset)
        scaling = {"mean": (mean + offset) / white, "std": std / white}
        geometry = self._sizes() if self.do_resize and self.size else {}
        if self.resample is not None:
            geometry["interpolation"] = _KERNELS[self.resample]
        return Preprocessing({name: tuple(v.tolist()) for name, v in scaling.items()}, geometry)

    def _sizes(self) -> dict[str, Any]:
        assert self.size
        resized = min(self.size.values())
        if self.crop_pct and resized < _CROPPING_CONVNEXT:
            return _geometry(resized, self.crop_pct, stretch=False)
        crop = self.crop_size if self.do_center_crop is not False else None
        # A bare number is the shorter side before a crop, and otherwise both sides.
        keeps_shape = "shortest_edge" in self.size or ("side" in self.size and bool(crop))
        side = min(crop.values()) if crop else resized
        return _geometry(side, side / resized, stretch=not keeps_shape or bool(self.crop_pct))


class TimmSettings(pydantic.BaseModel):
    """The pretrained_cfg within timm's config.json."""

    mean: Means | None = None
    std: Spreads | None = None
    input_size: tuple[Literal[3], Count, Count] | None = None
    interpolation: str | None = None
    crop_pct: Positive = 0.875
    crop_mode: Literal["center", "squash"] = "center"

    def preprocessing(self, usual_mean: Means, usual_std: Spreads) -> Preprocessing:
        geometry = {}
        if self.input_size:
            side = min(self.input_size[1:])
            geometry = _geometry(side, self.crop_pct, stretch=self.crop_mode == "squash")
        if self.interpolation:
            geometry["interpolation"] = self.interpolation
        scaling = {"mean": self.mean or usual_mean, "std": self.std or usual_std}
        return Preprocessing(scaling, geometry)


def _geometry(side: int, share: float, stretch: bool) -> dict[str, Any]:
    return {"image_size": side, "test_crop_share": min(share, 1), "stretch": stretch}
