"""Reads a configuration of LAMDA-PILOT, or of the authors' copies of it, as our options."""

from collections.abc import Mapping
from typing import Any

from cflat_jax.config.checking import convert
from cflat_jax.errors import ExperimentError
from cflat_jax.methods import METHODS
from cflat_jax.training.recipe import Milestones

_STEPPED = ("finetune", "lwf", "ewc", "replay", "icarl", "wa", "der", "memo", "slca", "duct")
"""These have milestones, unless they name a scheduler."""
_RENAMED = {
    "init_cls": "base_classes",
    "increment": "increment",
    "batch_size": "batch_size",
    "optimizer": "base_optimizer",
    **dict.fromkeys(("epochs", "tuned_epoch", "later_epochs", "boosting_epochs"), "epochs"),
    **dict.fromkeys(("init_epoch", "init_epochs", "epc_init"), "first_epochs"),
    **dict.fromkeys(("lrate", "later_lr", "lr"), "lr"),
    "weight_decay": "weight_decay",
    "init_weight_decay": "first_weight_decay",
    "train_base": "train_trunk",
    "size": "pool_size",
    "length": "prompt_length",
    "pull_constraint_coeff": "key_weight",
    "ffn_num": "adapter_size",
    "M": "projection_size",
    "alpha": "other_subspaces",
    "merge_scalar": "merge_weight",
    "head_merge_ratio": "transport_weight",
    "epc_re": "retrain_epochs",
    "bcb_lr_scale": "backbone_lr_scale",
    "compression_epochs": "compression_epochs",
    "beta1": "boosting_balance",
    "beta2": "compression_balance",
    "ca_epochs": "alignment_epochs",
}
_WITHOUT_EFFECT = {
    *("prefix", "device", "num_workers", "debug", "csv_name", "t_max", "vpt_type"),
    *("prompt_token_num", "get_original_backbone", "predefined_key", "use_simplecil"),
    *("model_postfix", "wa_value"),
}
_OURS = {
    **dict.fromkeys(("skip", "train_adaptive", "shared_prompt_key", "same_key_value"), False),
    **dict.fromkeys(("use_diagonal", "use_old_data", "moni_adam", "cls_fixed"), False),
    **dict.fromkeys(("reinit_optimizer", "prompt_pool", "prompt_key", "pull_constraint"), True),
    **dict.fromkeys(("use_g_prompt", "use_e_prompt", "use_RP", "recalc_sim", "use_reweight"), True),
    **dict.fromkeys(("use_prefix_tune_for_g_prompt", "use_prefix_tune_for_e_prompt"), True),
    **dict.fromkeys(("initializer", "prompt_key_init"), "uniform"),
    **dict.fromkeys(("drop", "drop_path"), 0),
    **dict.fromkeys(("is_teacher_wa", "is_student_wa"), False),
    **{"oofc": "ft", "lambda_okd": 1, "ca_with_logit_norm": 0.1},
    **{"T": 2, "alpha_aux": 1, "adapter_num": -1, "ot_reg": 0.01, "embedding_key": "cls"},
    **{"global_pool": "token", "g_prompt_layer_idx": [0, 1], "e_prompt_layer_idx": [2, 3, 4]},
    "freeze": ["blocks", "patch_embed", "cls_token", "norm", "pos_embed"],
}
"""What we have no option for, with the value that describes what we do."""
_FOLDERS = {"imagenetr": "imagenet-r", "imageneta": "imagenet-a", "vtab": "vtab-cil/vtab"}
_VIT = {"mean": (0, 0, 0), "std": (1, 1, 1), "augment": "resized-crop"}
_VITS = {
    False: "timm/vit_base_patch16_224.augreg_in21k_ft_in1k",
    True: "timm/vit_base_patch16_224.augreg_in21k",
}


def translate(config: Mapping[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """Returns our options, still unchecked; and the keys that they do not honour, with their
    values.
    """
    rest = {key: value for key, value in config.items() if key not in _WITHOUT_EFFECT}
    method = str(rest.pop("model_name", "")).lower().replace("_", "-")
    if method not in METHODS:
        raise ExperimentError(
            f"Its model_name is {config.get('model_name')!r:.80}, but we have {', '.join(METHODS)}."
        )
    options: dict[str, Any] = {"method": method, "optimizer": "vanilla", "defaults": "published"}
    options |= {ours: rest.pop(key) for key, ours in _RENAMED.items() if key in rest}
    if "init_lr" in rest:
        options["first_lr" if "lr" in options else "lr"] = rest.pop("init_lr")
    if method == "simplecil":  # It trains nothing.
        for name in ("epochs", "lr", "weight_decay", "base_optimizer"):
            options.pop(name, None)
        rest.pop("min_lr", None)
    elif not options.keys() & {"epochs", "first_epochs"}:  # PyCIL keeps these in its code.
        rest["epochs and rates"] = "not in the file"
    for part in (_data, _backbone, _memory, _schedule, _of_the_method):
        options |= part(rest, options)

    is_dual = method == "dualprompt"
    ours = _OURS | {
        "head_type": "token" if is_dual else "prompt",
        "use_prompt_mask": is_dual,
        "shared_prompt_pool": is_dual,
        "top_k": 1,
        "g_prompt_length": options.get("prompt_length"),
        "lr_re": options.get("lr"),
        "pretrained": "/" in options.get("backbone", "/"),
    }
    return options, [f"{k} = {v!r:.60}" for k, v in rest.items() if k not in ours or ours[k] != v]


# Each of these takes out of `rest` the keys that it honours.


def _data(rest: dict[str, Any], options: Mapping[str, Any]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    if name := str(rest.pop("dataset", "")).lower():
        cifar = {"cifar10": "cifar10", "cifar100": "cifar100", "cifar224": "cifar100"}
        found["data"] = cifar.get(name) or f"data/{_FOLDERS.get(name, name)}"
    seeds = rest.pop("seed", 1993)
    first, *further = seeds if isinstance(seeds, list) and seeds else [seeds]
    if further:  # A run has one. --orders and --seeds make more.
        rest["seed"] = further
    order = {"order_seed": first} if _switch(rest, "shuffle", True) else {"class_order": "sorted"}
    return found | order | {"seed": first}


def _backbone(rest: dict[str, Any], options: Mapping[str, Any]) -> dict[str, Any]:
    name = str(rest.pop("backbone_type", None) or rest.pop("convnet_type", "")).lower()
    if "vit_b" in name:
        return _VIT | {"backbone": _VITS["in21k" in name]}
    resnet = name.removeprefix("memo_")
    if resnet not in ("resnet18", "resnet32", "resnet34"):
        raise ExperimentError(f"Its backbone_type is {name!r:.80}, but we have ViT-B and ResNets.")
    return {"backbone": resnet} | ({"stem": "imagenet"} if name == "memo_resnet18" else {})


def _memory(rest: dict[str, Any], options: Mapping[str, Any]) -> dict[str, Any]:
    total = rest.pop("memory_size", 0)
    each = rest.pop("memory_per_class", 0)
    found = (
        {"memory_per_class": each} if _switch(rest, "fixed_memory", False) else {"memory": total}
    )
    return found if "memory" in METHODS[options["method"]].options_type.model_fields else {}


def _schedule(rest: dict[str, Any], options: Mapping[str, Any]) -> dict[str, Any]:
    is_stepped = options["method"] in _STEPPED
    kind = rest.pop("scheduler", "steplr" if is_stepped else "cosine")
    floor = rest.get("min_lr")
    if kind == "cosine" and options["method"] == "coda-prompt":
        kind = "quarter-cosine"
    if kind != "cosine" or not floor:
        rest.pop("min_lr", None)
    first = rest.pop("init_milestones", None)
    factor = rest.pop("init_lr_decay", 0.1)
    later = rest.pop("milestones", first)
    later_factor = rest.pop("lrate_decay", factor)
    if kind != "steplr":
        return {"schedule": kind}
    epochs = options.get("epochs", 0)
    reached = {
        "first_milestones": _before(
            later if first is None else first, options.get("first_epochs", epochs)
        ),
        "milestones": _before(later, epochs),
    }
    if not any(reached.values()):
        return {"schedule": "constant"}
    factors = {"init_lr_decay": factor, "lrate_decay": later_factor}
    if later_factor == factor or first is None:
        return reached | {"milestone_factor": later_factor}
    rest |= {key: value for key, value in factors.items() if value != 0.1}
    return reached


def _before(milestones: Any, epochs: Any) -> list[int]:
    count = convert("epochs", epochs, int)
    return [epoch for epoch in convert("milestones", milestones or (), Milestones) if epoch < count]


def _switch(rest: dict[str, Any], key: str, default: bool) -> bool:
    return convert(key, rest.pop(key, default), bool)


def _of_the_method(rest: dict[str, Any], options: Mapping[str, Any]) -> dict[str, Any]:
    match options["method"]:
        case "l2p" | "dualprompt" as method:
            found = {
                "prompt_choice": "batch" if _switch(rest, "batchwise_prompt", True) else "image"
            }
            return found | ({"top_k": rest.pop("top_k", 5)} if method == "l2p" else {})
        case "ease":
            weight = rest.pop("beta", 0)
            return {"untouched_subspace": weight if _switch(rest, "use_init_ptm", False) else 0}
        case "memo":
            return {"random_branch": "/" in options["backbone"]}
        case "der":  # PILOT, which has only ViTs, leaves the alignment out.
            return {"weight_alignment": "/" not in options["backbone"]}
        case "coda-prompt":
            sizes = convert(
                "prompt_param", rest.pop("prompt_param", (100, 8, 0)), tuple[int, int, float]
            )
            rest |= {"prompt_param[2]": sizes[2]} if sizes[2] else {}
            return {"pool_size": sizes[0], "prompt_length": sizes[1]}
        case "ranpac":
            return {"by_task": True}
        case "duct":
            return {"merge_by_similarity": True}
    return {}
