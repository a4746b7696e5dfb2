"""The declaration of an option as a dataclass field, and the options of code design.

The CLI reads these declarations to print its help, so this module must not import NumPy.
"""

from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple

from codebooks.errors import InputError

MAX_STEP = 4
_MINIMUMS = {"rho1": 1, "rho2": 1, "gamma": 0, "step": 1, "time_limit": 0, "tries": 1, "width": 2}


class OptionInfo(NamedTuple):
    """What the CLI, the Python API and the settings reference show for one option.

    Attributes:
        description: The help text.
        usage: The flag and its metavar, such as `--size PIXELS`. Empty if only `--set` and config files set the option.
        fallback: Description of a default that is resolved at run time.
        keyword: The keyword in the Python API, if it differs from the field's name.
        accepts: The annotation of that keyword, if it accepts more than the field's type.
        commands: The commands that have the flag, if `train` does not have it.
        is_path: Whether the value is a path, which is made absolute before it is sent to a cluster.
    """

    description: str
    usage: str = ""
    fallback: str = ""
    keyword: str = ""
    accepts: str = ""
    commands: tuple[str, ...] = ()
    is_path: bool = False


def declare_option(description: str, usage: str = "", default: Any = None, **details: Any) -> Any:
    """Return a dataclass field that declares an option.

    `default` is a value, a function that returns it, or `dataclasses.MISSING` for a required option. `details` are
    other attributes of `OptionInfo`, and the limits `ge`, `gt` and `le`, which pydantic enforces.
    """
    metadata: dict[str, Any] = {name: details.pop(name) for name in ("ge", "gt", "le") if name in details}
    metadata["option"] = OptionInfo(description, usage, **details)
    if callable(default):
        return field(default_factory=default, metadata=metadata)
    return field(default=default, metadata=metadata)


def _declare_design_option(description: str, usage: str, fallback: str) -> Any:
    return declare_option(description, usage, fallback=fallback, commands=("design",))


@dataclass(frozen=True)
class DesignOptions:
    """Options that only some codes accept. None selects the code's default."""

    rho1: int | None = _declare_design_option("Minimum distance between columns of an ip code.", "--rho1 N", "K/3")
    rho2: int | None = _declare_design_option("Maximum distance between columns of an ip code.", "--rho2 N", "2K/3")
    gamma: float | None = _declare_design_option(
        "Maximum difference in rows between the two sides of a column.", "--gamma ROWS", "a 60/40 split"
    )
    step: int | None = _declare_design_option(f"Columns that ip adds per step, 1 to {MAX_STEP}.", "--step N", "2")
    solver: str | None = _declare_design_option(
        "Solver of the ip codes: highs or gurobi.", "--solver NAME", "gurobi only with a full licence"
    )
    time_limit: float | None = _declare_design_option(
        "Time limit of the solver, in seconds.", "--time-limit SECONDS", "600 for ip, 60 for ip1 and ip3"
    )
    tries: int | None = _declare_design_option("Random draws for the dense and sparse codes.", "--tries N", "10,000")
    width: int | None = declare_option(
        "Width of a trellis or a tree.", "--width B", fallback="auto", accepts="int | Literal['auto']"
    )

    def __post_init__(self) -> None:
        for name, value in self.get_specified_options().items():
            if name in _MINIMUMS and not value >= _MINIMUMS[name]:
                raise InputError(f"`code.{name}` must be at least {_MINIMUMS[name]}, but is {value}")
        if self.step and self.step > MAX_STEP:
            raise InputError(f"`code.step` must be at most {MAX_STEP}, but is {self.step}")

    def get_specified_options(self) -> dict[str, Any]:
        """Return the fields of `DesignOptions` that are not None, by name."""
        values = {option.name: getattr(self, option.name) for option in fields(DesignOptions)}
        return {name: value for name, value in values.items() if value is not None}
