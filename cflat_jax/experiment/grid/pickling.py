"""Sends a user's own code along with a run, since a worker elsewhere could not import it."""

import sys
from collections.abc import Iterable
from pathlib import Path
from types import ModuleType

import cloudpickle


def with_own_code(content: object, objects: Iterable[object]) -> bytes:
    """Pickles `content`, with the code of the modules that define `objects` or lie beside those."""
    registered = cloudpickle.list_registry_pickle_by_value()
    modules = [module for module in _own_modules(objects) if module.__name__ not in registered]
    for module in modules:
        cloudpickle.register_pickle_by_value(module)
    try:
        return cloudpickle.dumps(content)
    finally:
        for module in modules:
            cloudpickle.unregister_pickle_by_value(module)


def _own_modules(objects: Iterable[object]) -> set[ModuleType]:
    names = {getattr(each, "__module__", None) for each in objects}
    folders = {_own_folder(sys.modules.get(name)) for name in names if name} - {None}
    if not folders:
        return set()
    loaded = [module for module in list(sys.modules.values()) if isinstance(module, ModuleType)]
    return {module for module in loaded if _own_folder(module) in folders}


def _own_folder(module: ModuleType | None) -> Path | None:
    """Returns None for a module that is installed, and so is at the workers too."""
    file = vars(module).get("__file__") if module else None
    if not module or not file or module.__name__ not in sys.modules:
        return None
    package = module.__name__.partition(".")[0]
    is_installed = {"site-packages", "dist-packages"} & {*Path(file).parts}
    if is_installed or package == "cflat_jax" or package in sys.stdlib_module_names:
        return None
    return Path(file).parent
