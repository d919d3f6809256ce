"""A user's own Flax module as a backbone: any Linen or NNX module from images to features."""

import dataclasses
import inspect
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import nnx

from cflat_jax.backends.layers import Layers
from cflat_jax.errors import ExperimentError

_COLLECTIONS = ("params", "batch_stats")


def is_own(value: object) -> bool:
    """Accepts a module, or a Linen module with its variables."""
    is_pair = isinstance(value, tuple) and len(value) == 2 and isinstance(value[0], nn.Module)
    return is_pair or isinstance(value, nn.Module | nnx.Module)


def _mode(module: Any, train: bool, valid: jax.Array | None) -> dict[str, Any]:
    """Returns those keywords that the module's `__call__` names."""
    offered = {"train": train, "training": train, "deterministic": not train, "valid": valid}
    named = inspect.signature(module.__call__).parameters
    return {name: value for name, value in offered.items() if name in named}


@dataclasses.dataclass(frozen=True, eq=False)
class OwnBackbone:
    """Has the `init` and `apply` of the built-in backbones."""

    module: Any
    variables: Any = None
    feature_size: int = 0
    layers: Layers = dataclasses.field(default_factory=Layers)
    """They give it only its precision."""

    @classmethod
    def of(cls, value: Any) -> "OwnBackbone":
        return cls(*value) if isinstance(value, tuple) else cls(value)

    def sized(self, shape: tuple[int, ...], layers: Layers) -> "OwnBackbone":
        images = jax.ShapeDtypeStruct((2, *shape), jnp.float32)
        variables = jax.eval_shape(self.init, jax.random.key(0), images)
        if others := variables.keys() - _COLLECTIONS:
            raise ExperimentError(
                f"A backbone may have params and batch_stats, but not {', '.join(others)}."
            )
        output = jax.eval_shape(self.apply, variables, images)
        if getattr(output, "ndim", None) != 2 or not output.size:
            raise ExperimentError(
                f"A backbone must return one array (images, features), but gave {output}."
            )
        return dataclasses.replace(self, feature_size=output.shape[1], layers=layers)

    def init(self, key: jax.Array, images: jax.Array) -> dict[str, Any]:
        if isinstance(self.module, nnx.Module):
            states = nnx.state(self.module, nnx.Param, nnx.BatchStat)
            return dict(zip(_COLLECTIONS, map(nnx.to_pure_dict, states), strict=True))
        variables = self.variables or self.module.init(
            key, images, **_mode(self.module, False, None)
        )
        return {"params": {}} | dict(variables)

    def apply(
        self,
        variables: Any,
        images: jax.Array,
        *,
        train: bool = False,
        valid: jax.Array | None = None,
        mutable: Any = False,
        rngs: Any = None,
    ) -> Any:
        def applied(variables: Any, images: jax.Array) -> Any:
            return self._apply(variables, images, train, valid, mutable, rngs)

        return self.layers.precisely(applied)(variables, images)

    def _apply(
        self,
        variables: Any,
        images: jax.Array,
        train: bool,
        valid: jax.Array | None,
        mutable: Any,
        rngs: Any,
    ) -> Any:
        mode = _mode(self.module, train, valid)
        if isinstance(self.module, nn.Module):
            return self.module.apply(variables, images, mutable=mutable, rngs=rngs, **mode)
        model = nnx.clone(self.module)
        for collection in variables.values():
            nnx.update(model, collection)
        (model.train if train else model.eval)()
        if rngs:
            for number, (_, stream) in enumerate(nnx.iter_graph(model)):
                if isinstance(stream, nnx.RngKey):
                    stream.set_value(jax.random.fold_in(rngs["dropout"], number))
        features = model(images, **mode)
        stats = nnx.to_pure_dict(nnx.state(model, nnx.BatchStat))
        return (features, {"batch_stats": stats}) if mutable else features
