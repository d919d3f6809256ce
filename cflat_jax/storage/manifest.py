"""run.json: what a run is, so that it can be resumed, and its model used without its data."""

from pathlib import Path
from typing import Any

from cflat_jax.data.feeds import FeedName
from cflat_jax.errors import ExperimentError
from cflat_jax.options import flag
from cflat_jax.results import Saved

# Where things are does not matter: checksums say whether they are the same. The feed is settled
# apart from its option.
_FREE = {"data", "data_dir", "image_cache", "feed"}


class Manifest(Saved):
    file_name = "run.json"

    config: dict[str, Any]
    options: dict[str, Any]
    """Those that were given, with which `--resume` alone starts the run again."""
    preset: str | None
    data_checksum: int
    """Of the class names, and the labels and pixels of the images in use."""
    weights_sha256: str | None
    architecture: dict[str, Any] | None
    """None for a user's own backbone."""
    tasks: list[tuple[int, int, int]]
    """Each one's number, and its labels from and before."""
    label_names: list[str]
    feed: FeedName = "host"
    """The one that `--feed` came to."""

    @property
    def eval_batch_size(self) -> int:
        """Runs from before that option tested at their training batch size."""
        return self.config.get("eval_batch_size", self.config["batch_size"])

    def refuse_changes(self, new: "Manifest", out: Path) -> None:
        ignored = _FREE | ({"backbone"} if self.weights_sha256 and new.weights_sha256 else set())
        ignored |= set() if self.config.get("prompt_choice") == "batch" else {"eval_batch_size"}
        saved = self.config | {"eval_batch_size": self.eval_batch_size}
        for name, old in saved.items():
            if name not in ignored and new.config.get(name) != old:
                change = f"with {flag(name)} {old}, not {new.config.get(name)}"
                break
        else:
            if new.weights_sha256 != self.weights_sha256:
                change = "from other pretrained weights"
            elif new.data_checksum != self.data_checksum:
                change = "on other data: an image, a label or a class has changed"
            else:
                return
        raise ExperimentError(
            f"The run in {out} was started {change}. Resume it as it was, or choose another --out."
        )


class Request(Saved):
    """What a comparison was asked for."""

    file_name = "compare.json"

    preset: str | None
    options: dict[str, Any]
    """As given, with the comparison's own."""
