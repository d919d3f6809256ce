"""The cells of a comparison, each a method with an optimizer, and the jobs of each."""

import dataclasses
import itertools
from typing import Any, NamedTuple, Self

from cflat_jax.config.checking import check_options, fields_for
from cflat_jax.config.presets import override
from cflat_jax.config.schema import Values
from cflat_jax.experiment.grid.axes import ComparisonOptions, Variant
from cflat_jax.experiment.grid.jobs import Arms, Job, Jobs, Repeats
from cflat_jax.experiment.planning.plan import Plan
from cflat_jax.experiment.planning.planner import Planner

_VALIDATION = 0.1


class Cell(NamedTuple):
    method: Variant | None
    """None if the comparison has a single one, among its shared options."""
    optimizer: Variant
    row: str
    """The method's part of its folders."""
    settings: tuple[Values, ...] = ()
    """The combinations of swept values that differ for this cell. Without a sweep, one is empty."""

    @property
    def label(self) -> str:
        return "/".join(variant.label for variant in (self.method, self.optimizer) if variant)

    @property
    def options(self) -> dict[str, Any]:
        of_method = {"method": self.method.choice} | self.method.options if self.method else {}
        return override(of_method, {"optimizer": self.optimizer.choice} | self.optimizer.options)

    @property
    def is_swept(self) -> bool:
        return len(self.settings) > 1


@dataclasses.dataclass(frozen=True)
class Cells:
    planner: Planner
    repeats: Repeats
    shared: Values
    brought: set[str]
    """The options that any cell knows. One that came with another's class is no error."""
    by_label: dict[str, Cell]

    @classmethod
    def of(
        cls, planner: Planner, axes: ComparisonOptions, shared: Values, named: list[str]
    ) -> Self:
        """`named` says which of "method" and "order" the first folders have in their names."""
        methods: tuple[Variant | None, ...] = axes.methods or (None,)
        cells = []
        for method, optimizer in itertools.product(methods, axes.optimizers):
            is_named = "method" in named or method is not methods[0]
            cells.append(
                Cell(method, optimizer, f"{method.folder}/" if method and is_named else "")
            )
        brought = {name for cell in cells for name in fields_for({**shared, **cell.options})}
        repeats = Repeats(axes.orders, axes.seeds, "order" in named)
        unchecked = cls(planner, repeats, shared, brought, {})

        checked: dict[str, Any] = {}
        for cell in cells:
            checked |= check_options(unchecked._known(cell, shared))
        by_label = {
            cell.label: cell._replace(settings=unchecked._distinct(cell, axes.settings()))
            for cell in cells
        }
        return cls(planner, repeats, {name: checked[name] for name in shared}, brought, by_label)

    def plan(self, cell: Cell, setting: Values) -> Plan:
        """Returns the plan of the cell's first run with that setting."""
        return self.planner.plan(self._options(cell, setting))

    def jobs(self, cell: Cell, setting: Values, folder: str = "", **more: Any) -> Jobs:
        first = Job(self._options(cell, setting) | more, self.planner.preset)
        return self.repeats.jobs(self.planner, folder or cell.row + cell.optimizer.folder, first)

    def trials_of(self, cell: Cell) -> Arms:
        """Returns an arm for each setting, by its folder. A single setting needs no trial."""
        if not cell.is_swept:
            return {}
        validation = self.shared.get("validation") or _VALIDATION
        arms = {}
        for number, setting in enumerate(cell.settings):
            folder = f"trials/{cell.row}{cell.optimizer.folder}-{number}"
            arms[folder] = self.jobs(cell, setting, folder, validation=validation)
        return arms

    def _known(self, cell: Cell, options: Values) -> dict[str, Any]:
        """Adds the cell's method and optimizer, and leaves out what only other cells know."""
        choices = {n: v for n, v in cell.options.items() if n in ("method", "optimizer")}
        foreign = self.brought - fields_for({**options, **choices}).keys()
        return {name: value for name, value in options.items() if name not in foreign} | choices

    def _options(self, cell: Cell, setting: Values) -> dict[str, Any]:
        options = override(self._known(cell, {**self.shared, **setting}), cell.options)
        if setting:  # The sweep has used the validation split, so the chosen setting is tested.
            options.pop("validation", None)
        return options

    def _distinct(self, cell: Cell, settings: list[dict[str, Any]]) -> tuple[Values, ...]:
        """Leaves out settings that differ only in options which the cell ignores or fixes."""
        found: dict[str, Values] = {}
        for setting in settings:
            config = self.plan(cell, setting).manifest.config
            read = [v for k, v in setting.items() if k in config and k not in cell.options]
            found.setdefault(repr((config, read)), setting)
        return tuple(found.values())
