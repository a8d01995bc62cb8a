"""Hashers, which map feature matrices to bits: one module per method, independent of files and Milvus."""

from importlib import import_module
from importlib.metadata import entry_points
from typing import TYPE_CHECKING, Any

from milvus_phh.errors import InputError, validate_values
from milvus_phh.hashers.base import Corpus, Hasher, InMemoryCorpus, total

if TYPE_CHECKING:
    from milvus_phh.hashers.estimators import PHH, SSH

__all__ = ["PHH", "SSH", "Corpus", "Hasher", "InMemoryCorpus", "create_hasher", "list_hasher_names", "total"]

ENTRY_POINT_GROUP = "milvus_phh.hashers"
BUILT_IN = {
    "phh": "phh.LearnedPHH",
    "phh-paper": "paper.PaperPHH",
    "phh-w": "paper.WeightedPHH",
    "ssh": "ssh.SparseSpectralHashing",
    "sh": "sh.SpectralHashing",
    "shs": "shs.SemanticGraphHashing",
    "hsh": "paper.HypergraphSpectral",
    "lsh": "lsh.LSH",
    "e2lsh": "lsh.E2LSH",
    "itq": "itq.ITQ",
    "cca-itq": "cca.CanonicalITQ",
    "rbm": "rbm.StackedRBM",
}


def list_hasher_names() -> list[str]:
    """Return the names of the built-in hashers, then those that other packages register."""
    return list(dict.fromkeys([*BUILT_IN, *sorted(entry_points(group=ENTRY_POINT_GROUP).names)]))


def get_hasher_class(name: str) -> type[Hasher]:
    if name in BUILT_IN:
        module_name, _, class_name = BUILT_IN[name].partition(".")
        hasher_class: type[Hasher] = getattr(import_module(f"{__name__}.{module_name}"), class_name)
    elif name in list_hasher_names():
        hasher_class = entry_points(group=ENTRY_POINT_GROUP)[name].load()
    else:
        raise InputError(
            f"Unknown hasher {name!r}. Choose from {', '.join(list_hasher_names())}, or install its package."
        )
    return hasher_class


def create_hasher(name: str, **settings: Any) -> Hasher:
    """Return an untrained hasher. Raise InputError if `name` is unknown or `settings` are invalid."""
    return validate_values(get_hasher_class(name), settings, f"hasher {name}")


def __getattr__(name: str) -> Any:
    if name in ("PHH", "SSH"):  # scikit-learn takes most of a second to import
        return getattr(import_module(f"{__name__}.estimators"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
