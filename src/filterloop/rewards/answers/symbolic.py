"""math-verify's verdict on two formulas, with no text run as code and a limit on its time.

By default math-verify passes its input to `eval` through SymPy, rounds to six decimals, and reports a comparison
that ran out of time as a wrong answer. This module uses signals and patches, so it works only in a process's main
thread, which is where a Grader calls it.
"""

import logging
import re
import signal
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any
from unittest import mock

import math_verify
import sympy
from latex2sympy2_extended import NormalizationConfig
from math_verify.grader import is_relation
from sympy.parsing import sympy_parser

# The limit is CPU time and not wall time, so that a busy machine gives the same grades.
CPU_SECONDS = 5.0
_AGREEING_DIGITS = 60
_MOST_DIGITS = 100_000
_DECIMAL = re.compile(r"-?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d{1,4})?", re.ASCII)
# math-verify takes these names for constants even with a subscript, so that I_1 would equal I_2.
_RESERVED_NAME = re.compile(r"(?<![a-zA-Z\\])([EIe]|\\gamma)_\{")
_HAS_I = re.compile(r"(?<![a-zA-Z])i")
# math-verify's units include single letters, by which 2s would equal 2t.
_LATEX = math_verify.LatexExtractionConfig(
    normalization_config=NormalizationConfig(
        basic_latex=True, units=False, malformed_operators=True, nits=True, boxed="all", equations=False
    )
)
# math-verify warns that its own time limit is off.
logging.getLogger("math_verify").setLevel(logging.ERROR)


class _OutOfTime(BaseException):
    """It is not an Exception, since math-verify would catch that and report a wrong answer."""


def are_equivalent(given: str, truth: str) -> bool:
    """Raise TimeoutError if it cannot tell in time."""
    with _without_eval(), _time_limit():
        givens, truths = _parsed(given), _parsed(truth)
        if not (givens and truths) or (_is_huge(givens[0]) and not _is_huge(truths[0])):
            return False
        # math-verify takes any two tiny numbers for equal.
        if (one := _as_rational(givens[0])) is not None and (other := _as_rational(truths[0])) is not None:
            return bool(one == other)
        if isinstance(truths[0], sympy.Union) or isinstance(givens[0], sympy.Union):
            truths[0], givens[0] = _as_union(truths[0]), _as_union(givens[0])
        return _verify(truths, givens) or (
            _HAS_I.search(f"{given} {truth}") is not None and _verify(_as_complex(truths[0]), _as_complex(givens[0]))
        )


def _verify(truths: list[Any], givens: list[Any]) -> bool:
    return bool(
        math_verify.verify(
            truths, givens, numeric_precision=_AGREEING_DIGITS, allow_set_relation_comp=True, timeout_seconds=None
        )
    )


def _as_union(expression: Any) -> Any:
    """math-verify reads "x < 0 or x > 1" as a set of two inequalities."""
    if isinstance(expression, sympy.FiniteSet) and all(map(is_relation, expression.args)):
        with suppress(NotImplementedError, TypeError, ValueError):
            return sympy.Or(*expression.args).as_set()
    return expression


def _as_complex(expression: Any) -> list[Any]:
    """math-verify reads i as an unknown."""
    if not isinstance(expression, sympy.Expr | sympy.Eq):
        return []
    return [expression.xreplace({one: sympy.I for one in expression.free_symbols if str(one) == "i"})]


def _parsed(formula: str) -> list[Any]:
    """Return the formula's SymPy expression, if it parses, followed by its normalised text."""
    formula = _RESERVED_NAME.sub(lambda name: f"\\xi_{{{ord(name[1][-1])}", formula)
    return list(math_verify.parse(f"\\boxed{{{formula}}}", [_LATEX], parsing_timeout=None))


def _as_rational(expression: Any) -> Any:
    """Return the exact rational value, or None. A percentage gives None, since 5% may mean 5 or 0.05."""
    nodes = sympy.preorder_traversal(expression)
    if not all(isinstance(node, sympy.Rational | sympy.Add | sympy.Mul | sympy.Pow) for node in nodes):
        return None
    value = expression.doit()
    return value if value.is_Rational else None


def _is_huge(expression: Any) -> bool:
    """Check from the leaves upwards, so that nothing is evaluated before its parts are known to be small."""
    for node in sympy.postorder_traversal(expression):
        if isinstance(node, sympy.Pow) and node.is_number:
            digits = (node.exp.evalf() * sympy.log(abs(node.base.evalf()), 10)).evalf()
        elif isinstance(node, sympy.factorial) and node.is_number:
            digits = node.args[0].evalf()
        else:
            continue
        if digits.is_Float and abs(digits) > _MOST_DIGITS:
            return True
    return False


@contextmanager
def _without_eval() -> Iterator[None]:
    with (
        mock.patch.object(sympy_parser, "parse_expr", _number_or_name),
        # Modules that imported parse_expr by name still end up here.
        mock.patch.object(sympy_parser, "eval_expr", side_effect=ValueError("text is never run as code")),
    ):
        yield


def _number_or_name(text: str, *_: object, **__: object) -> Any:
    """Replace SymPy's parser. A decimal becomes a fraction, which is never rounded."""
    if _DECIMAL.fullmatch(text):
        return sympy.Rational(text)
    if text.isidentifier():
        return sympy.Symbol(text)
    raise ValueError("neither a number nor a name")


@contextmanager
def _time_limit() -> Iterator[None]:
    def interrupt(*_: object) -> None:
        raise _OutOfTime

    before = signal.signal(signal.SIGPROF, interrupt)
    try:
        # The timer repeats, in case a bare `except` swallows the interruption.
        signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS, 0.5)
        yield
    except _OutOfTime:
        raise TimeoutError(f"comparing the formulas took more than {CPU_SECONDS:g} seconds") from None
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, before)
