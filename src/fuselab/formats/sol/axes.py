"""Works out the value of an axis that is given as arithmetic on others. The text is parsed, and never run."""

import ast
import operator
from collections.abc import Callable, Mapping
from typing import Any

LARGEST = 2**53  # of any value on the way
LARGEST_EXPONENT = 64
OPERATORS: dict[type[ast.AST], Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.UAdd: operator.pos,
    ast.USub: operator.neg,
}


def _is_arithmetic(node: ast.AST) -> bool:
    if isinstance(node, ast.Constant):
        return type(node.value) in (int, float)
    return isinstance(node, (ast.BinOp, ast.UnaryOp, ast.Name, ast.Load, *OPERATORS))


def parsed(expression: str) -> ast.expr:
    """Parses an expression. It raises ValueError for anything but arithmetic on names and numbers."""
    try:
        tree = ast.parse(expression.strip(), mode="eval").body
    except SyntaxError:
        raise ValueError(f"{expression!r} is no expression") from None
    if not all(map(_is_arithmetic, ast.walk(tree))):
        raise ValueError(f"{expression!r} may have only names, numbers, brackets and + - * / // % **")
    return tree


def _value(node: ast.expr, known: Mapping[str, int]) -> float:
    found: Any
    match node:
        case ast.Name(name):
            if name not in known:
                raise ValueError(f"uses {name}, which has no value before it")
            found = known[name]
        case ast.UnaryOp(sign, operand):
            found = OPERATORS[type(sign)](_value(operand, known))
        case ast.BinOp(left, sign, right):
            operands = _value(left, known), _value(right, known)
            if isinstance(sign, ast.Pow) and abs(operands[1]) > LARGEST_EXPONENT:
                raise OverflowError
            found = OPERATORS[type(sign)](*operands)
        case _:
            found = ast.literal_eval(node)
    if isinstance(found, complex) or abs(found) > LARGEST:
        raise OverflowError
    return found


def value_of(expression: str, known: Mapping[str, int]) -> int:
    """Evaluates an expression on those axes. It raises ValueError unless that gives a size."""
    tree = parsed(expression)
    try:
        value = _value(tree, known)
    except ZeroDivisionError:
        raise ValueError(f"{expression!r} divides by zero") from None
    except OverflowError:
        raise ValueError(f"{expression!r} is out of range") from None
    except ValueError as error:
        raise ValueError(f"{expression!r} {error}") from None
    if value < 0 or value != int(value):
        raise ValueError(f"{expression!r} gives {value:g}, which is no size")
    return int(value)
