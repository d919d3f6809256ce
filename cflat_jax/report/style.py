"""How figures look, and how they become files. They are made for one column of a paper."""

import contextlib
import io
import itertools
import math
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, Literal

from cflat_jax.report.cells import printed
from cflat_jax.report.names import split_label
from cflat_jax.storage.results import Arm

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

COLUMN_INCHES = 3.25
_MOST_INCHES = 7.5
"""A page has room for this height and a caption."""
_IN_PRINT: Any = {
    "font.size": 7.5,
    "axes.titlesize": "medium",
    "axes.linewidth": 0.6,
    "grid.linewidth": 0.5,
    "lines.linewidth": 1.1,
    "lines.markersize": 3.5,
    "xtick.labelsize": 7,
    "ytick.labelsize": 7,
    "legend.fontsize": 7,
}
OPTIMIZER_COLOURS = {
    "vanilla": "#555555",
    "sam": "#009e73",
    "looksam": "#56b4e9",
    "ae-sam": "#999933",
    "ss-sam": "#44aa99",
    "gsam": "#cc79a7",
    "msam": "#8c510a",
    "gam": "#882255",
    "cflat": "#0072b2",
    "cflat-pp": "#332288",
    "turbo": "#d55e00",
    "steady": "#e69f00",
}
OTHER_COLOURS = ("#7b3294", "#1b7837", "#000000", "#e7298a", "#a6761d", "#17becf", "#b2182b")
"""For whatever is not one of our optimizers."""
_MARKERS = "osD^vP*X"
_DASHES = ("-", "--", ":", "-.")

Look = dict[str, Any]


def in_print() -> contextlib.AbstractContextManager[None]:
    """Figures that are made and saved within it have the type sizes of a paper."""
    import matplotlib  # Slow to import.

    return matplotlib.rc_context(_IN_PRINT)


def looks(arms: Mapping[str, Arm]) -> dict[str, Look]:
    """Gives an optimizer its colour, and tells its arms apart by their dashes.

    If there is only one optimizer, colours stand for the arms. Markers serve in black and white.
    """
    names = {label: split_label(arm.optimizer)[0] for label, arm in arms.items()}
    spare = itertools.cycle(OTHER_COLOURS)
    colours = {n: OPTIMIZER_COLOURS.get(n) or next(spare) for n in dict.fromkeys(names.values())}
    has_one_optimizer = len(colours) == 1 and len(arms) > 1
    dashes = {name: itertools.cycle(_DASHES) for name in colours}
    return {
        label: {
            "color": next(spare) if has_one_optimizer else colours[name],
            "linestyle": next(dashes[name]),
            "marker": marker,
        }
        for (label, name), marker in zip(names.items(), itertools.cycle(_MARKERS))
    }


def new_figure(
    name: str,
    title: str,
    rows: int = 1,
    columns: int = 1,
    row_inches: float = 1.5,
    width: float = COLUMN_INCHES,
    **sharing: Any,
) -> tuple["Figure", list["Axes"]]:
    """Returns the figure and its panels. `name` is for its file, and `title` for its caption."""
    # A bare Figure needs no display and leaves pyplot's state alone.
    from matplotlib.figure import Figure

    height = min(0.3 + rows * row_inches, _MOST_INCHES)
    figure = Figure(figsize=(width, height), layout="constrained")
    figure.set_label(name)
    figure.suptitle(printed(title), parse_math=False)
    panels = list(figure.subplots(rows, columns, squeeze=False, **sharing).flat)
    for axes in panels:
        axes.grid(alpha=0.3)
    return figure, panels


def add_legend(figure: "Figure", panels: Iterable["Axes"]) -> None:
    """Puts it below the panels, in as many columns as fit."""
    import matplotlib
    from matplotlib.font_manager import FontProperties

    entries: dict[str, Any] = {}
    for axes in panels:
        handles, labels = axes.get_legend_handles_labels()
        entries |= dict(zip(labels, handles, strict=True))
    if not entries:
        return
    em = FontProperties(size=matplotlib.rcParams["legend.fontsize"]).get_size_in_points() / 72
    entry_inches = em * (3.8 + 0.56 * max(map(len, entries)))
    columns = max(1, int(figure.get_figwidth() / entry_inches))
    layout: Any = {"ncols": columns, "columnspacing": 1, "frameon": False}
    figure.legend([*entries.values()], [*entries], loc="outside lower center", **layout)
    figure.set_figheight(figure.get_figheight() + 1.5 * em * math.ceil(len(entries) / columns))


def plain(name: str) -> str:
    """Returns a name as it is printed, in a form that Matplotlib does not take for a formula."""
    return printed(name).replace("$", r"\$")


def whole_ticks(axis: Any) -> None:
    axis.get_major_locator().set_params(integer=True)


def png(figure: "Figure") -> bytes:
    image = io.BytesIO()
    figure.savefig(image, format="png", dpi=130)
    return image.getvalue()


def vector(figure: "Figure", kind: Literal["pdf", "svg"]) -> bytes:
    """The same figure gives the same bytes. Publishers refuse Matplotlib's usual Type 3 fonts."""
    import matplotlib

    undated = {"CreationDate": None} if kind == "pdf" else {"Date": None}
    image = io.BytesIO()
    with matplotlib.rc_context({"pdf.fonttype": 42, "svg.hashsalt": "cflat"}):
        figure.savefig(image, format=kind, dpi=200, metadata=undated)
    return image.getvalue()
