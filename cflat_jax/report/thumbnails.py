"""Shows the images that may be wrong, as part of a report's page."""

import base64
import html
import io
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from PIL import Image

from cflat_jax.data.fingerprints import fingerprint
from cflat_jax.data.images.files import decode
from cflat_jax.data.images.pixels import Scale
from cflat_jax.errors import ExperimentError
from cflat_jax.report.cells import Number, Table
from cflat_jax.storage.manifest import Manifest
from cflat_jax.storage.results import Evaluation, Results, Suspect

_SIDE = 128
_MOST_SHOWN = 200


class Gallery(NamedTuple):
    name: str
    title: str
    suspects: Sequence[Suspect]
    scale: Scale

    def table(self) -> Table:
        head = ["Path", "Filed as", "Other class", "Probability", "Other path"]
        rows = [
            [
                s.path,
                s.filed_as,
                s.other_class,
                Number(s.probability, absent=""),
                s.other_path or "",
            ]
            for s in self.suspects
        ]
        return Table(self.name, self.title, head, rows).without_empty_columns()

    def hypertext(self) -> str:
        cards = "\n".join(_card(suspect, self.scale) for suspect in self.suspects[:_MOST_SHOWN])
        rest = len(self.suspects) - _MOST_SHOWN
        more = f"<p>{self.name}.csv lists {rest:,} more.</p>" if rest > 0 else ""
        return f'<h2>{self.title}</h2>\n<div class="gallery">\n{cards}\n</div>\n{more}'


def galleries(run: Path, results: Results) -> list[Gallery]:
    """Has those of the run, and that of an evaluation in its usual place."""
    scale = Manifest.load(run).scale if (run / Manifest.file_name).exists() else Scale()
    evaluation = run / "evaluation" / Evaluation.file_name
    mistakes = Evaluation.load(evaluation).mistakes if evaluation.exists() else []
    found = [
        Gallery("doubts", "Labels in doubt", results.doubts, scale),
        Gallery("doubles", "Images filed twice", results.doubles, scale),
        Gallery("mistakes", "Mistakes in the evaluation", mistakes, scale),
    ]
    return [gallery for gallery in found if gallery.suspects]


def _card(suspect: Suspect, scale: Scale) -> str:
    verdict = f"looks like {suspect.other_class}"
    if suspect.other_path:
        verdict = f"also as {suspect.other_class}, in {suspect.other_path}"
    elif suspect.probability is not None:
        verdict += f" ({suspect.probability:.0%})"
    lines = suspect.path, f"Filed as {suspect.filed_as}; {verdict}"
    caption = "<br>".join(map(html.escape, lines))
    return f"<figure>{_thumbnail(suspect, scale)}<figcaption>{caption}</figcaption></figure>"


def _thumbnail(suspect: Suspect, scale: Scale) -> str:
    """Only the very image is shown, so results from elsewhere cannot draw other files in."""
    try:
        pixels = scale.rgb(decode(suspect.path)) if Path(suspect.path).is_file() else None
    except (ExperimentError, OSError):
        pixels = None
    if pixels is None or fingerprint(pixels) != suspect.fingerprint:
        return ""
    image = Image.fromarray(pixels)
    image.thumbnail((_SIDE, _SIDE))
    content = io.BytesIO()
    image.save(content, "JPEG", quality=90)
    return (
        f'<img alt="" src="data:image/jpeg;base64,{base64.b64encode(content.getvalue()).decode()}">'
    )
