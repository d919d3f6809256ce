"""Imports the FILE.py:NAME that a user has typed. Nothing else in the package imports by name."""

import functools
import importlib.util
import inspect
import re
import sys
import traceback
from pathlib import Path
from types import ModuleType
from typing import Any

from flax import nnx

from cflat_jax.errors import ExperimentError, reason_for
from cflat_jax.experiment.grid.axes import Variant, variants
from cflat_jax.models.own import is_own
from cflat_jax.options import OWN_PREFIX
from cflat_jax.paths import user_path
from cflat_jax.wording import did_you_mean

_KINDS = ("method", "backbone", "optimizer", "base_optimizer")


def with_objects(options: dict[str, Any]) -> dict[str, Any]:
    """Returns the typed options, with objects in place of FILE.py:NAME."""
    found = dict(options)
    for kind in ("method", "optimizer"):
        if f"{kind}s" in found:
            found[f"{kind}s"] = [_variant(kind, each) for each in variants(found[f"{kind}s"])]
        if kind in found:  # As in a comparison, it may bring options.
            single = variants(found[kind])
            choice, more = single[0] if len(single) == 1 else (found[kind], {})
            found |= more | {kind: choice}
    if "baseline" in found:
        found["baseline"] = _baseline(found["baseline"])
    return _objects(found)


def _baseline(text: str) -> Variant | str:
    """Leaves it to the comparison to refuse anything but a single name."""
    named = variants(text)
    return _variant("baseline", named[0]) if len(named) == 1 else text


def _variant(kind: str, variant: Variant) -> Variant:
    return Variant(_object(kind, variant.choice), _objects(variant.options))


def _objects(options: dict[str, Any]) -> dict[str, Any]:
    return {name: _object(name, v) if name in _KINDS else v for name, v in options.items()}


def _object(kind: str, text: str) -> Any:
    if text.endswith(".py"):
        raise ExperimentError(f"Say which object of {text} you mean: {text}:NAME.")
    match = re.fullmatch(r"(.+\.py):(\w+)", text)
    if text.startswith(OWN_PREFIX) or not match:
        return text
    file = user_path(match[1])
    if not file.is_file():
        raise ExperimentError(f"{match[1]} does not exist.")
    try:
        module = _imported(file.resolve())
        if not hasattr(module, match[2]):
            raise ExperimentError(f"{file} has no {match[2]}.{did_you_mean(match[2], dir(module))}")
        found = getattr(module, match[2])
        return _built(found) if kind == "backbone" else found
    except ExperimentError:
        raise
    except Exception as error:
        line = getattr(error, "lineno", None) or _line_in(file.resolve(), error)
        where = f"{file}, line {line}" if line else text
        raise ExperimentError(
            f"In {where}: {type(error).__name__}: {reason_for(error)}."
        ) from error


def _line_in(file: Path, error: Exception) -> int | None:
    frames = traceback.extract_tb(error.__traceback__)
    return next((frame.lineno for frame in reversed(frames) if frame.filename == str(file)), None)


def _built(backbone: Any) -> Any:
    """A module's class, or a function that makes one, is called."""
    if is_own(backbone) or not callable(backbone):
        return backbone
    maker = backbone.__init__ if inspect.isclass(backbone) else backbone
    takes_rngs = "rngs" in inspect.signature(maker).parameters
    return backbone(rngs=nnx.Rngs(0)) if takes_rngs else backbone()


@functools.cache
def _imported(file: Path) -> ModuleType:
    """As Python would run it, it finds the modules beside it."""
    name = f"cflat_own_{_imported.cache_info().currsize}"
    spec = importlib.util.spec_from_file_location(name, file)
    assert spec and spec.loader
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    sys.path.append(str(file.parent))
    spec.loader.exec_module(module)
    return module
