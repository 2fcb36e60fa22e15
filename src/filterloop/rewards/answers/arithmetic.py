"""Compares two formulas by value. They are parsed here and never run as code, and the work is bounded."""

import re
from collections import deque
from typing import Any

import mpmath

_Number = Any
_MATH = mpmath.MPContext()
_MATH.dps = 60
_AGREEING_DIGITS = 45
_LONGEST = 400
_LARGEST_EXPONENT = 1000
_LARGEST_BITS = 100_000

_FUNCTIONS = {name: getattr(_MATH, name) for name in ("sqrt", "sin", "cos", "tan", "ln", "log")}
_TOKEN = re.compile(rf"\\?(frac|pi|{'|'.join(_FUNCTIONS)})|(\d+\.?\d*|\.\d+|\*\*|\S)")
_CLOSERS = {"(": ")", "{": "}", "[": "]"}


def have_equal_values(one: str, other: str) -> bool:
    """Compare plain or LaTeX arithmetic. Letters are unknowns, which are tested with two arbitrary sets of values."""
    try:
        pairs = [(_Parser(one, trial).whole(), _Parser(other, trial).whole()) for trial in (1, -2)]
    except (ValueError, ArithmeticError, RecursionError):
        return False
    return all(abs(a - b) <= max(abs(a), abs(b)) / 10**_AGREEING_DIGITS for a, b in pairs)


class _Parser:
    def __init__(self, text: str, trial: int) -> None:
        if len(text) > _LONGEST:
            raise ValueError("too long")
        self._tokens: deque[str] = deque(name or other for name, other in _TOKEN.findall(text))
        self._trial = trial
        self._last = ""

    def whole(self) -> _Number:
        value = self._sum()
        if self._tokens:
            raise ValueError("more follows")
        return value

    def _sum(self) -> _Number:
        value = self._product()
        while self._next in ("+", "-"):
            term = self._product()
            is_cancelled = abs(value + term) <= abs(term) / 10**_AGREEING_DIGITS
            value = _MATH.zero if is_cancelled else value + term
        return value

    def _product(self) -> _Number:
        value = self._signed()
        while True:
            if self._take("*"):
                value *= self._signed()
            elif self._take("/"):
                value /= self._signed()
            elif self._next.isalpha() or self._next in _CLOSERS or (self._next[:1].isdigit() and self._last in ")}"):
                value *= self._power()
            else:
                return value

    def _signed(self) -> _Number:
        if self._take("-"):
            return -self._signed()
        return self._signed() if self._take("+") else self._power()

    def _power(self) -> _Number:
        base = self._atom()
        if not (self._take("^") or self._take("**")):
            return base
        return _raised(base, self._signed())

    def _atom(self) -> _Number:
        token = self._pop()
        if token in _CLOSERS:
            value = self._sum()
            if self._pop() != _CLOSERS[token]:
                raise ValueError("a bracket is not closed")
            return value
        if token == "frac":
            return self._argument() / self._argument()
        if token == "sqrt" and self._next == "[":
            degree = self._atom()
            return _raised(self._atom(), 1 / degree)
        if token in _FUNCTIONS:
            return _bounded(_FUNCTIONS[token](_bounded(self._atom(), bits=200)))
        if token == "pi":
            return +_MATH.pi
        if token.isalpha():
            return self._trial * _MATH.ln(ord(token) + abs(self._trial) / 7) / 3
        if not (token.isascii() and token.replace(".", "").isdigit()):
            raise ValueError("not a number")
        return _MATH.mpf(token)

    def _argument(self) -> _Number:
        """Without braces, LaTeX takes one digit."""
        if self._next.isdigit() and len(self._next) > 1:
            digits = self._pop()
            self._tokens.extendleft([digits[1:], digits[0]])
        return self._atom()

    @property
    def _next(self) -> str:
        return self._tokens[0] if self._tokens else ""

    def _take(self, token: str) -> bool:
        return self._next == token and bool(self._pop())

    def _pop(self) -> str:
        if not self._tokens:
            raise ValueError("it ends too soon")
        self._last = self._tokens.popleft()
        return self._last


def _raised(base: _Number, exponent: _Number) -> _Number:
    if abs(exponent) > _LARGEST_EXPONENT:
        raise OverflowError
    return _bounded(base**exponent)


def _bounded(value: _Number, bits: int = _LARGEST_BITS) -> _Number:
    if not _MATH.isfinite(value) or (value and abs(_MATH.mag(value)) > bits):
        raise OverflowError
    return value
