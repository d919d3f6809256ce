"""What a continual-learning method of your own can build on: our methods, and their parts."""

from cflat_jax.data.batches import Batch
from cflat_jax.data.stream import Task
from cflat_jax.methods.anacp import AnaCP
from cflat_jax.methods.coda_prompt import CodaPrompt
from cflat_jax.methods.core.abilities import (
    CrossValidates,
    Forgets,
    HasParts,
    KeepsImages,
    LearnsLater,
    LearnsOnline,
    ReadsItsBatch,
    Trains,
)
from cflat_jax.methods.core.adapter_tuning import AdapterObjective, adapted_features, tune_adapters
from cflat_jax.methods.core.bank import Bank
from cflat_jax.methods.core.base import Method, Scores
from cflat_jax.methods.core.classifier import (
    ClassifierObjective,
    Network,
    NewClassesObjective,
    OneNetwork,
    SeenClassesObjective,
    TuningOptions,
    Weights,
    infer,
)
from cflat_jax.methods.core.frozen_vit import ViTMethod
from cflat_jax.methods.core.losses import batch_mean, cross_entropy, distillation
from cflat_jax.methods.core.memory import Memory, MemoryOptions, WithMemory, herd
from cflat_jax.methods.core.objectives import OutputObjective, Outputs, WithObjective
from cflat_jax.methods.core.prompting import Prompting, PromptOptions
from cflat_jax.methods.core.prototypes import class_means
from cflat_jax.methods.core.refitting import Refitting
from cflat_jax.methods.core.rehearsal import Rehearsal
from cflat_jax.methods.core.reservoir import Reservoir, WithReservoir
from cflat_jax.methods.core.untrained import Untrained
from cflat_jax.methods.der import Der
from cflat_jax.methods.derpp import DerPP
from cflat_jax.methods.dualprompt import DualPrompt
from cflat_jax.methods.duct import Duct
from cflat_jax.methods.ease import Ease
from cflat_jax.methods.er_ace import ErAce
from cflat_jax.methods.ewc import EWC
from cflat_jax.methods.fecam import FeCAM
from cflat_jax.methods.finetune import Finetune
from cflat_jax.methods.foster import Foster
from cflat_jax.methods.icarl import DistillationObjective, ICaRL
from cflat_jax.methods.joint import Joint
from cflat_jax.methods.l2p import L2P
from cflat_jax.methods.lwf import LwF
from cflat_jax.methods.memo import Memo
from cflat_jax.methods.probe import Probe
from cflat_jax.methods.ranpac import RanPac
from cflat_jax.methods.replay import Replay
from cflat_jax.methods.simplecil import SimpleCIL
from cflat_jax.methods.slca import Slca
from cflat_jax.methods.wa import WeightAlignment
from cflat_jax.models.adapters import Adapters
from cflat_jax.models.backbones import features_of, train_features
from cflat_jax.models.heads import CosineHead, LinearHead, cosines, normalise
from cflat_jax.options import Options
from cflat_jax.training.step import Objective
from cflat_jax.training.trainer import Trainer

__all__ = [
    "EWC",
    "L2P",
    "AdapterObjective",
    "Adapters",
    "AnaCP",
    "Bank",
    "Batch",
    "ClassifierObjective",
    "CodaPrompt",
    "CosineHead",
    "CrossValidates",
    "Der",
    "DerPP",
    "DistillationObjective",
    "DualPrompt",
    "Duct",
    "Ease",
    "ErAce",
    "FeCAM",
    "Finetune",
    "Forgets",
    "Foster",
    "HasParts",
    "ICaRL",
    "Joint",
    "KeepsImages",
    "LearnsLater",
    "LearnsOnline",
    "LinearHead",
    "LwF",
    "Memo",
    "Memory",
    "MemoryOptions",
    "Method",
    "Network",
    "NewClassesObjective",
    "Objective",
    "OneNetwork",
    "Options",
    "OutputObjective",
    "Outputs",
    "Probe",
    "PromptOptions",
    "Prompting",
    "RanPac",
    "ReadsItsBatch",
    "Refitting",
    "Rehearsal",
    "Replay",
    "Reservoir",
    "Scores",
    "SeenClassesObjective",
    "SimpleCIL",
    "Slca",
    "Task",
    "Trainer",
    "Trains",
    "TuningOptions",
    "Untrained",
    "ViTMethod",
    "WeightAlignment",
    "Weights",
    "WithMemory",
    "WithObjective",
    "WithReservoir",
    "adapted_features",
    "batch_mean",
    "class_means",
    "cosines",
    "cross_entropy",
    "distillation",
    "features_of",
    "herd",
    "infer",
    "normalise",
    "train_features",
    "tune_adapters",
]
