"""Users' class names as labels in a picture, in whatever script they are."""

from collections.abc import Sequence

_LONGEST = 24


def axis_labels(names: Sequence[str]) -> tuple[list[str], str]:
    """Returns labels that can be told apart, and the family of the font to draw them in.

    A name that no installed font can draw becomes its row's number in the table of classes.
    """
    family, characters = _best_font({*"".join(names)})
    shortened = [name if len(name) <= _LONGEST else f"{name[: _LONGEST - 1]}…" for name in names]
    labels = []
    for number, label in enumerate(shortened, 1):
        if not {*label} <= characters:
            label = f"class {number} of the table"
        elif shortened.count(label) > 1:
            label = f"{label} ({number})"
        labels.append(label)
    return labels, family


def _best_font(wanted: set[str]) -> tuple[str, set[str]]:
    """Returns Matplotlib's own font, unless it lacks a character and another has them all."""
    from matplotlib import font_manager  # Slow to import.

    def characters(family: str) -> set[str]:
        file = font_manager.findfont(font_manager.FontProperties(family=[family]))
        return set(map(chr, font_manager.get_font(file).get_charmap()))

    # That one has a box for every character.
    installed = {name for name in font_manager.get_font_names() if "Last Resort" not in name}
    families = ["DejaVu Sans", *sorted(installed)]
    family = next((name for name in families if wanted <= characters(name)), families[0])
    return family, characters(family)
