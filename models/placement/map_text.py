"""Reads a device map as people paste it."""

import ast
import re
import textwrap
import unicodedata

from .. import limits
from ..errors import UserError
from ..hardware.cards import Place
from .plan import DeviceMap

TYPOGRAPHY = str.maketrans("“”‘’", "\"\"''", "\ufeff\u200b")
FENCES_AND_COMMENTS = re.compile(r"(?m)^[ \t]*```.*|(^|(?<=[,{]))[ \t]*//.*")  # Markdown's, and those of editors' JSON


def read_map(text: str) -> DeviceMap:
    """The map in JSON or in a piece of Python, which is parsed and never run."""
    if len(text) > limits.MAP_CHARACTERS:
        raise UserError("The device map is longer than {limit:,} characters.", limit=limits.MAP_CHARACTERS)
    source = unicodedata.normalize("NFKC", text).translate(TYPOGRAPHY)
    source = textwrap.dedent(FENCES_AND_COMMENTS.sub("", source))
    blank_lines = source[: len(source) - len(source.lstrip())].count("\n")  # kept, so that lines keep their numbers
    try:
        tree = ast.parse("\n" * blank_lines + source.strip())
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise UserError("The device map is neither JSON nor a Python dict: {cause}.", cause=error) from None
    node = _named_map(tree) or next((n for n in ast.walk(tree) if isinstance(n, ast.Dict)), None)
    if not (result := _follow_changes(tree, node) if node else {}):
        raise UserError('The device map is empty. Write it as {"module name": GPU number, ...}.')
    return result


def _entries(node: ast.Dict) -> DeviceMap:
    result: DeviceMap = {}
    for key, value in zip(node.keys, node.values, strict=True):
        name = _name(key, value.lineno)
        if result.setdefault(name, place := _place(name, value)) != place:
            raise UserError("The device map names '{name}' twice, on different cards.", name=name)
    return result


def _name(key: ast.expr | None, line: int) -> str:
    if not (isinstance(key, ast.Constant) and isinstance(key.value, str)):
        raise UserError("Line {line} of the device map is computed. Write each module name out in quotes.", line=line)
    return key.value.strip()


def _assigned(node: ast.AST) -> list[tuple[str, ast.expr | None]]:
    """What an assignment assigns to, as it is written, and its value."""
    if isinstance(node, ast.AnnAssign):
        return [(ast.unparse(node.target), node.value)]
    return [(ast.unparse(target), node.value) for target in node.targets] if isinstance(node, ast.Assign) else []


def _named_map(tree: ast.AST) -> ast.Dict | None:
    """The dict that is called device_map, or is passed under that name, in a script or in `plan --json`'s output."""
    pairs: list[tuple[object, ast.expr | None]] = []
    for node in ast.walk(tree):
        pairs += _assigned(node)
        if isinstance(node, ast.keyword):
            pairs.append((node.arg, node.value))
        elif isinstance(node, ast.Dict):
            pairs += [(getattr(key, "value", None), value) for key, value in zip(node.keys, node.values, strict=True)]
    passed = [value.id for name, value in pairs if name == "device_map" and isinstance(value, ast.Name)]
    found = (value for wanted in (*passed, "device_map") for name, value in pairs if name == wanted)
    return next((value for value in found if isinstance(value, ast.Dict)), None)


def _follow_changes(tree: ast.AST, written: ast.Dict) -> DeviceMap:
    """The map after the plain statements that follow it. A line that would change it in any other way is refused."""
    result = _entries(written)
    for scope in ast.walk(tree):
        for field in ("body", "orelse"):
            body = block if isinstance(block := getattr(scope, field, None), list) else []
            for place, statement in enumerate(body):
                for name in [name for name, value in _assigned(statement) if value is written]:
                    applied = [one for one in body[place + 1 :] if _apply(one, name, result)]
                    _refuse_other_changes(tree, name, [statement, *applied], written.lineno)
    return result


def _apply(statement: ast.stmt, name: str, result: DeviceMap) -> bool:
    """Returns whether the statement is one of those that are understood."""

    def is_the_map(node: ast.expr) -> bool:
        return ast.unparse(node) == name

    def is_an_entry(node: ast.expr) -> bool:
        return isinstance(node, ast.Subscript) and is_the_map(node.value)

    match statement:
        case ast.Assign(targets, ast.Dict() as new) if all(map(is_the_map, targets)):
            result.clear()
            result |= _entries(new)
        case ast.Assign(targets, value) if all(map(is_an_entry, targets)):
            for key in (_name(getattr(target, "slice", None), statement.lineno) for target in targets):
                result[key] = _place(key, value)
        case ast.Delete(targets) if all(map(is_an_entry, targets)):
            for target in targets:
                result.pop(_name(getattr(target, "slice", None), statement.lineno), None)
        case ast.AugAssign(target, ast.BitOr(), ast.Dict() as new) if is_the_map(target):
            result |= _entries(new)
        case ast.Expr(ast.Call(ast.Attribute(target, "update"), [ast.Dict() as new], [])) if is_the_map(target):
            result |= _entries(new)
        case _:
            return False
    return True


def _refuse_other_changes(tree: ast.AST, name: str, understood: list[ast.stmt], first_line: int) -> None:
    """A name may take the result of a function that the script defines, which is then taken to return the map."""
    functions = {node.name for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)}
    passed_over = {node for statement in understood for node in ast.walk(statement)}
    for node in ast.walk(tree):
        match node:
            case _ if node in passed_over or getattr(node, "lineno", 0) < first_line:
                continue
            case ast.Assign(targets, ast.Call(ast.Name(function))) if function in functions:
                passed_over.update(target for target in targets if isinstance(target, ast.Name))
                continue
            case ast.Subscript(changed, _, ast.Store() | ast.Del()) | ast.Assign(_, changed):
                pass
            case ast.Attribute(changed, method) if method not in ("get", "items", "keys", "values", "copy"):
                pass
            case ast.Name(_, ast.Store()) as changed:
                pass
            case ast.keyword("device_map", ast.Dict() | ast.BinOp() as value):
                changed = next((one for one in ast.walk(value) if isinstance(one, ast.Name)), value)
            case _:
                continue
        if isinstance(changed, ast.Name | ast.Attribute | ast.Subscript) and ast.unparse(changed) == name:
            raise UserError(
                "Line {line} changes the device map in a way that is not read. Write it as {example}.",
                line=changed.lineno,
                example=f"{name}['lm_head'] = 0",
            )


def _place(name: str, value: ast.expr) -> Place:
    written = ast.unparse(value)
    word = re.sub(r"torch\.device|[()'\s]", "", written).lower()
    if word == "cpu":
        return "cpu"
    if match := re.fullmatch(r"cuda|(?:cuda[:,])?(\d+)", word):
        return int(match[1] or 0)
    raise UserError(
        "Line {line} of the device map puts '{name}' on {written}. Use a GPU's number, or \"cpu\".",
        line=value.lineno,
        name=name,
        written=written,
    )
