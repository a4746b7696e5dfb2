"""A solver-independent integer program, and its HiGHS and Gurobi back ends."""

import itertools
import math
import time
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from typing import NamedTuple, Self

import numpy as np

from codebooks.arrays import Doubles
from codebooks.errors import InputError, require_choice

Assignment = Mapping[int, float]  # variable index -> value
GUROBI_EVALUATION_LIMIT = 2000  # variables or constraints


@dataclass
class IntegerProgram:
    """A mixed-integer linear program that maximizes the product of `objective` with the variables."""

    lower_bounds: list[float] = field(default_factory=list)
    upper_bounds: list[float] = field(default_factory=list)
    objective: list[float] = field(default_factory=list)
    is_integer: list[bool] = field(default_factory=list)
    constraints: list[tuple[float, dict[int, float], float]] = field(default_factory=list)

    def add_variable(self, lower: float = 0, upper: float = 1, objective: float = 0, is_integer: bool = True) -> int:
        """Add a variable, by default a binary one, and return its index."""
        self.lower_bounds.append(lower)
        self.upper_bounds.append(upper)
        self.objective.append(objective)
        self.is_integer.append(is_integer)
        return len(self.objective) - 1

    def add_constraint(
        self, terms: Iterable[tuple[int, float]], lower: float = -math.inf, upper: float = math.inf
    ) -> None:
        """Bound the sum of `terms`, which are pairs (variable index, coefficient)."""
        coefficients: dict[int, float] = defaultdict(float)
        for variable, coefficient in terms:
            coefficients[variable] += coefficient
        self.constraints.append((lower, coefficients, upper))

    def fix_variables(self, values: Assignment) -> Self:
        """Return a copy in which the variables in `values` are constants."""
        program = replace(self, lower_bounds=list(self.lower_bounds), upper_bounds=list(self.upper_bounds))
        for variable, value in values.items():
            program.lower_bounds[variable] = program.upper_bounds[variable] = value
        return program


class Solution(NamedTuple):
    """The outcome of one solve."""

    values: Doubles | None  # None if no solution was found
    is_proved: bool  # whether `values` is optimal or, without values, the program is infeasible


@dataclass(frozen=True)
class Solver:
    """A back end, and a `time.monotonic` deadline that all of its solves share."""

    name: str
    deadline: float = math.inf

    @classmethod
    def create(cls, name: str = "auto", time_limit: float = math.inf) -> Self:
        """Start a time limit in seconds. The name "auto" selects Gurobi if it has a full licence, else HiGHS."""
        require_choice("solver", name, ["auto", *_BACKENDS])
        if name == "auto":
            name = "gurobi" if has_full_gurobi_licence() else "highs"
        return cls(name, time.monotonic() + time_limit)

    @property
    def is_timed_out(self) -> bool:
        """Whether the deadline has passed."""
        return time.monotonic() >= self.deadline

    def solve(self, program: IntegerProgram, start: Assignment | None = None, max_nodes: int | None = None) -> Solution:
        """Solve `program` from the partial solution `start`, within `max_nodes` branch-and-bound nodes."""
        if self.is_timed_out:
            return Solution(None, False)
        return _BACKENDS[self.name](program, start or {}, max(0.001, self.deadline - time.monotonic()), max_nodes)


@cache
def has_full_gurobi_licence() -> bool:
    """Return whether Gurobi solves a program that exceeds the limit of its evaluation licence."""
    program = IntegerProgram()
    for _ in range(GUROBI_EVALUATION_LIMIT + 1):
        program.add_variable()
    try:
        _solve_with_gurobi(program, {}, math.inf, None)
    except InputError:
        return False
    return True


def _solve_with_highs(program: IntegerProgram, start: Assignment, seconds: float, max_nodes: int | None) -> Solution:
    import highspy

    rows = [coefficients for _, coefficients, _ in program.constraints]
    model = highspy.HighsLp()
    model.num_row_, model.num_col_ = len(rows), len(program.objective)
    model.sense_ = highspy.ObjSense.kMaximize
    model.col_cost_ = program.objective
    model.col_lower_, model.col_upper_ = program.lower_bounds, program.upper_bounds
    types = (highspy.HighsVarType.kContinuous, highspy.HighsVarType.kInteger)
    model.integrality_ = [types[is_integer] for is_integer in program.is_integer] if any(program.is_integer) else []
    model.row_lower_ = [lower for lower, _, _ in program.constraints]
    model.row_upper_ = [upper for _, _, upper in program.constraints]
    model.a_matrix_.format_ = highspy.MatrixFormat.kRowwise
    model.a_matrix_.start_ = [0, *itertools.accumulate(map(len, rows))]
    model.a_matrix_.index_ = [variable for row in rows for variable in row]
    model.a_matrix_.value_ = [coefficient for row in rows for coefficient in row.values()]
    highs = highspy.Highs()
    highs.silent()
    highs.setOptionValue("time_limit", seconds)
    if max_nodes:
        highs.setOptionValue("mip_max_nodes", max_nodes)
    highs.passModel(model)
    if start:
        highs.setSolution(len(start), np.array(list(start), np.int32), np.array(list(start.values()), float))
    highs.run()
    is_feasible = highs.getInfo().primal_solution_status == highspy.kSolutionStatusFeasible
    is_proved = highs.getModelStatus() in (highspy.HighsModelStatus.kOptimal, highspy.HighsModelStatus.kInfeasible)
    return Solution(np.array(highs.getSolution().col_value) if is_feasible else None, is_proved)


def _solve_with_gurobi(program: IntegerProgram, start: Assignment, seconds: float, max_nodes: int | None) -> Solution:
    import gurobipy
    from gurobipy import GRB

    parameters = {"OutputFlag": 0, "Threads": 1, "TimeLimit": seconds, "NodeLimit": max_nodes or math.inf}
    types = [GRB.INTEGER if is_integer else GRB.CONTINUOUS for is_integer in program.is_integer]
    try:
        with gurobipy.Env(params=parameters) as environment, gurobipy.Model(env=environment) as model:
            variables = list(map(model.addVar, program.lower_bounds, program.upper_bounds, program.objective, types))
            for lower, row, upper in program.constraints:
                expression = gurobipy.LinExpr(list(row.values()), [variables[variable] for variable in row])
                for sense, limit in ((GRB.GREATER_EQUAL, lower), (GRB.LESS_EQUAL, upper)):
                    if math.isfinite(limit):
                        model.addLConstr(expression, sense, limit)
            for variable, value in start.items():
                variables[variable].Start = value
            model.ModelSense = GRB.MAXIMIZE
            model.optimize()
            values = np.array([variable.X for variable in variables]) if model.SolCount else None
            return Solution(values, model.Status in (GRB.OPTIMAL, GRB.INFEASIBLE, GRB.INF_OR_UNBD))
    except gurobipy.GurobiError as error:
        if error.errno == GRB.Error.SIZE_LIMIT_EXCEEDED:
            raise InputError(
                f"a program of {len(program.objective):,} variables and {len(program.constraints):,} constraints is "
                f"too large for Gurobi's evaluation licence, which allows {GUROBI_EVALUATION_LIMIT:,} of each: "
                "use `code.solver=highs`, or install a full licence"
            ) from None
        raise InputError(f"Gurobi failed ({error}): use `code.solver=highs`") from None


_BACKENDS = {"highs": _solve_with_highs, "gurobi": _solve_with_gurobi}
