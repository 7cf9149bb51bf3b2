"""Parses and prints model.mil, the text of a compiled model's program.

Literals and types are kept as they are spelt, so what Apple's compiler wrote prints back unchanged.
Comments are kept too, and one from inside a statement is printed above it.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from math import isfinite, prod
from typing import NamedTuple, NoReturn, TypeVar

from tdtools.documents import text_of
from tdtools.errors import FormatError
from tdtools.models.coreml.mil import (
    FLEXIBLE,
    Argument,
    Binding,
    Dims,
    Element,
    Encoded,
    FlexibleInput,
    Function,
    Inline,
    MilBlock,
    MilProgram,
    Offsets,
    Operation,
    Stored,
    Type,
    Value,
    Variable,
)

MAX_BYTES = 128 << 20
MAX_DEPTH = 32

Item = TypeVar("Item")

# Apple's compiler writes no comments, but people who write MIL by hand do.
_COMMENT = r"//[^\r\n]*+"
_BLANK = rf"\s*+(?:{_COMMENT}\s*+)*+"
_GAP = f"(?P<gap>{_BLANK})"
_LINE_COMMENT = re.compile(r";[ \t]*+//")
# Apple's compiler has not been seen to write escapes, so a string may end in a backslash.
_STRING = r'(?:"[^"]*+"(?=\s*+(?:[,)\]}]|\Z))|"[^"\\]*+(?:\\.[^"\\]*+)*+")'
_NUMBER = r"[-+]?+(?:0[xX][\da-fA-F.]++(?:[pP][-+]?\d++)?|\d[\d.]*+(?:[eE][-+]?\d++)?|inf|nan)"
_ELEMENT = re.compile(f"{_STRING}|{_NUMBER}|true|false")
_ELEMENTS = re.compile(rf"(?:[\[\],\s]++|{_ELEMENT.pattern})++")
_BRACKET = re.compile(rf'{_STRING}|{_COMMENT}|[\[\](){{}}<>;"]')
_BLOBFILE = re.compile(rf"{_STRING}|{_COMMENT}|(BLOBFILE)")
_CLOSERS = {"(": ")", "[": "]", "{": "}", "<": ">"}
_DIMENSION = re.compile(r"\s*(?:(\d{1,10})|\?)\s*")
_SPACE = re.compile(_GAP)
_NAME, _CALL, _KEY, _REFERENCE, _TENSOR, _SCALAR = (
    re.compile(pattern + _GAP)
    for pattern in (
        r"([\w@.]++)",
        r"([\w@.]++)\s*+\(",
        r"([\w@.]++)\s*+=",
        rf"([\w@.]++)(?={_BLANK}[,)])",
        r"(tensor\s*+<\s*+(\w++)\s*+,\s*+\[([^\]\n]*+)\]\s*+>)",
        r"((\w++)())(?!\s*+<)",
    )
)


class Style(NamedTuple):
    """What a file's text has besides its program."""

    version: str
    has_bare_scalars: bool  # int32, not tensor<int32, []>
    first_comments: tuple[str, ...]
    last_comments: tuple[str, ...]
    ending: str


def parse(data: bytes) -> tuple[MilProgram, Style]:
    """Return the program in a model.mil. Raises FormatError, with the line and the cause."""
    return _Parser(text_of(data)).program()


class _Parser:
    """A recursive descent. Each method reads one thing, and the white space after it."""

    def __init__(self, text: str) -> None:
        self._text = text
        self._at = 0
        self._depth = 0
        self._types: dict[str, Type] = {}
        self._comments: list[str] = []

    def program(self) -> tuple[MilProgram, Style]:
        self._skip(0)
        first = self._take_comments()
        self._expect("program")
        self._expect("(")
        version = self._need(_NAME, "a version")
        self._expect(")")
        program = MilProgram(self._attributes(), [])
        self._expect("{")
        while not (program.functions and self._accept("}")):
            program.functions.append(self._function())
        if self._at < len(self._text):
            self._fail("the end of the file")
        is_bare = version != "1.0" and "tensor<string, []>" not in self._types
        ending = self._text[len(self._text.rstrip()) :]
        return program, Style(version, is_bare, first, self._take_comments(), ending)

    def _function(self) -> Function:
        self._expect("func")
        name = self._need(_NAME, "a function's name")
        self._expect("<")
        opset = self._need(_NAME, "an operation set")
        self._expect(">")
        self._expect("(")
        inputs, attributes = self._items(self._variable, ")"), self._attributes()
        comments, body = self._take_comments(), self._block([])
        self._expect(";")
        flexible = _flexible_inputs(attributes)
        return Function(name, inputs, attributes, {opset: body}, flexible, comments)

    def _block(self, inputs: list[Variable]) -> MilBlock:
        self._depth += 1
        self._check_depth(self._depth)
        self._expect("{")
        operations = []
        while not self._accept("}"):
            operations.append(self._operation())
        self._expect("->")
        self._expect("(")
        self._depth -= 1
        outputs = self._items(lambda: self._need(_NAME, "a name"), ")")
        return MilBlock(inputs, operations, outputs, last_comments=self._take_comments())

    def _operation(self) -> Operation:
        outputs = [] if _CALL.match(self._text, self._at) else self._items(self._variable, "=")
        kind = self._need(_CALL, "an operation")
        inputs, attributes = self._named(self._binding, ")"), self._attributes()
        comments, blocks = self._take_comments(), []
        while self._accept("("):
            blocks.append(self._block(self._items(self._variable, ")")))
        has_comment = _LINE_COMMENT.match(self._text, self._at)
        self._expect(";")
        line_comment = self._comments.pop(0) if has_comment else ""
        return Operation(kind, outputs, inputs, attributes, blocks or (), comments, line_comment)

    def _variable(self) -> Variable:
        kind = self._type()
        return Variable(self._need(_NAME, "a name"), kind)

    def _attributes(self) -> dict[str, Value]:
        return self._named(self._value, "]") if self._accept("[") else {}

    def _binding(self) -> Binding:
        return self._items(self._argument, ")") if self._accept("(") else self._argument()

    def _argument(self) -> Argument:
        found = self._take(_REFERENCE)
        return found[1] if found else self._value()

    def _value(self) -> Value:
        kind = self._type()
        self._expect("(")
        content = self._stored() if self._accept("BLOBFILE") else self._literal(kind)
        self._expect(")")
        return Value(kind, content)

    def _stored(self) -> Stored:
        def setting() -> Sequence[Element]:
            kind = self._type()
            self._expect("(")
            value = Value(kind, self._literal(kind))
            self._expect(")")
            try:
                return value.elements
            except ValueError:
                return ()

        self._expect("(")
        match self._named(setting, ")"):
            case {"path": [str(path)], "offset": [int(offset)], **rest} if offset >= 0 and not rest:
                stored = Stored(path, offset)
            case _:
                self._refuse("BLOBFILE needs one path and one offset")
        return stored

    def _literal(self, kind: Type) -> Encoded:
        start, parts = self._at, []
        if not kind.element:
            end = self._closing(")", start)
            parts = self._around_blobs(start, end)
        elif found := _ELEMENTS.match(self._text, start):
            end = found.end()
            if kind.element != "string" and found[0].count("[") != found[0].count("]"):
                self._at = end
                self._fail("a number" if self._text[end : end + 1] != ")" else "matching [ and ]")
        else:
            self._fail("a value")
        self._at = end
        return Encoded(self._text[start:end], _decode, tuple(parts))

    def _around_blobs(self, start: int, end: int) -> list[str | Stored]:
        """Return the blobs in a list or the like, with the text around them, if it has any."""
        parts: list[str | Stored] = []
        for found in _BLOBFILE.finditer(self._text, start, end):
            if found[1] and found.start() >= start:
                self._depth += 1
                self._check_depth(self._depth)
                self._skip(found.end())
                parts += self._text[start : found.start()], self._stored()
                self._depth -= 1
                start = self._at
        return [*parts, self._text[start:end]] if parts else []

    def _type(self) -> Type:
        start, comments = self._at, len(self._comments)
        if found := self._take(_TENSOR) or self._take(_SCALAR):
            source = found[1]
            if source not in self._types:
                self._types[source] = Type(found[2], self._shape(found[3]), source)
            return self._types[source]
        if self._need(_NAME, "a type") == "tensor":
            self._fail("a tensor's type, such as <fp16, [1, 8]>")
        self._expect("<")
        end = self._closing(">", self._at) + 1
        del self._comments[comments:]  # the type's own text keeps them
        self._skip(end)
        return Type("", (), self._text[start:end])

    def _shape(self, text: str) -> Dims:
        shape = []
        for each in text.split(",") if text.strip() else ():
            if not (found := _DIMENSION.fullmatch(each)):
                self._refuse(f"{each.strip()[:24]!r} is not a dimension")
            shape.append(int(found[1] or FLEXIBLE))
        if len(shape) > MAX_DEPTH:
            self._refuse(f"a tensor has more than {MAX_DEPTH} dimensions, the limit")
        return tuple(shape)

    def _closing(self, closer: str, start: int) -> int:
        """Return where the bracket that is open at `start` closes."""
        awaited = [closer]
        for found in _BRACKET.finditer(self._text, start):
            mark, self._at = found[0], found.start()
            if mark in _CLOSERS:
                awaited.append(_CLOSERS[mark])
                self._check_depth(len(awaited))
            elif mark == awaited[-1]:
                awaited.pop()
            elif len(mark) == 1:
                self._fail(repr(awaited[-1]))
            if not awaited:
                break
        else:
            self._at = len(self._text)
            self._fail(repr(awaited[-1]))
        return self._at

    def _items(self, read: Callable[[], Item], closer: str) -> list[Item]:
        items: list[Item] = []
        while not self._accept(closer):
            if items and not self._accept(","):
                self._fail(f"',' or {closer!r}")
            items.append(read())
        return items

    def _named(self, read: Callable[[], Item], closer: str) -> dict[str, Item]:
        pairs = self._items(lambda: (self._need(_KEY, "a name and '='"), read()), closer)
        if len(named := dict(pairs)) < len(pairs):
            self._refuse("an argument or attribute is given twice")
        return named

    def _take(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        if found := pattern.match(self._text, self._at):
            self._at = found.end()
            if "/" in found["gap"]:
                self._comments += map(str.rstrip, re.findall(_COMMENT, found["gap"]))
        return found

    def _take_comments(self) -> tuple[str, ...]:
        """Return the comments that have been passed since the last call."""
        comments, self._comments = self._comments, []
        return tuple(comments)

    def _need(self, pattern: re.Pattern[str], what: str) -> str:
        return (self._take(pattern) or self._fail(what))[1]

    def _accept(self, token: str) -> bool:
        if is_next := self._text.startswith(token, self._at):
            self._skip(self._at + len(token))
        return is_next

    def _expect(self, token: str) -> None:
        if not self._accept(token):
            self._fail(repr(token))

    def _skip(self, end: int) -> None:
        self._at = end
        self._take(_SPACE)

    def _check_depth(self, depth: int) -> None:
        if depth > MAX_DEPTH:
            self._refuse(f"it is nested more than {MAX_DEPTH} deep, the limit")

    def _fail(self, expected: str) -> NoReturn:
        rest = self._text[self._at : self._at + 24].partition("\n")[0]
        if self._at >= len(self._text):
            self._refuse(f"expected {expected}, but the file ends; it may be cut off")
        is_last = self._text.find("\n", self._at) < 0 and not self._text.endswith("}")
        hint = "; the file may be cut off" if is_last and self._at else ""
        self._refuse(f"expected {expected}, but found {rest!r}{hint}")

    def _refuse(self, cause: str) -> NoReturn:
        line = self._text.count("\n", 0, self._at) + 1
        raise FormatError(f"line {line}: {cause}")


def _decode(source: str, kind: Type) -> list[Element]:
    def element(token: str) -> Element:
        if token[0] == '"':
            return token[1:-1]
        if token in ("true", "false"):
            return token == "true"
        if "int" in kind.element:
            return int(token, 16 if "x" in token else 10)
        return float.fromhex(token) if "x" in token.lower() else float(token)

    try:
        return [element(token) for token in _ELEMENT.findall(source)]
    except OverflowError as error:
        raise ValueError(error) from error


def _flexible_inputs(attributes: Mapping[str, Value]) -> dict[str, FlexibleInput]:
    flexible = attributes.get("FlexibleShapeInformation")
    source = str(flexible.content[0]) if flexible else ""
    shapes: dict[str, list[Dims]] = {}
    defaults: dict[str, Dims] = {}
    _, *sections = re.split(r'\(\s*"(\w+)"\s*,', source)
    for title, section in zip(sections[::2], sections[1::2], strict=True):
        for name, lists in re.findall(r'"([^"]*+)"\s*,\s*(\[[-\d\s,\[\]]*+)', section):
            rows = [
                tuple(map(int, re.findall(r"-?\d{1,10}", each)))
                for each in re.findall(r"\[([^\[\]]++)\]", lists)
            ]
            if title == "RangeDims":
                shapes.setdefault(name, []).append(tuple(min(row[:1], default=1) for row in rows))
            elif title == "EnumeratedShapes" and rows:
                shapes.setdefault(name, []).extend(rows)
            elif title == "DefaultShapes" and rows:
                defaults[name] = rows[0]
    return {
        name: FlexibleInput(min(each, key=prod), defaults.get(name, ()))
        for name, each in shapes.items()
    }


def unparse(program: MilProgram, style: Style, offsets: Offsets) -> bytes:
    """Return a program's text, laid out as Apple's compiler lays it out."""
    return ("\n".join(_Printer(style, offsets).program(program)) + style.ending).encode()


class _Printer(NamedTuple):
    style: Style
    offsets: Offsets

    def program(self, program: MilProgram) -> Iterator[str]:
        yield from self.style.first_comments
        yield f"program({self.style.version})"
        if program.attributes:
            yield self._attributes(program.attributes)
        yield "{"
        for function in program.functions:
            yield from (f"    {each}" for each in function.comments)
            for opset, body in function.bodies.items():
                head = f"    func {function.name}<{opset}>({self._variables(function.inputs)})"
                if function.attributes:
                    head += f" {self._attributes(function.attributes)}"
                yield f"{head} {self._block(body, ' ' * 8)};"
        yield "}"
        yield from self.style.last_comments

    def _block(self, block: MilBlock, indent: str) -> str:
        lines = "".join(self._operation(op, indent + "    ") for op in block.operations)
        lines += "".join(f"{indent}    {each}\n" for each in block.last_comments)
        return f"{{\n{lines}{indent}}} -> ({', '.join(block.outputs)})"

    def _operation(self, op: Operation, indent: str) -> str:
        outputs = f"{self._variables(op.outputs)} = " if op.outputs else ""
        text = "".join(f"{indent}{each}\n" for each in op.comments)
        text += f"{indent}{outputs}{op.type}({self._named(op.inputs)})"
        text += self._attributes(op.attributes)
        indent += "    "
        for block in op.blocks:
            text += f"\n{indent}({self._variables(block.inputs)}) {self._block(block, indent)}"
        return f"{text}; {op.line_comment}\n" if op.line_comment else f"{text};\n"

    def _variables(self, variables: Iterable[Variable]) -> str:
        return ", ".join(f"{self._type(kind)} {name}" for name, kind in variables)

    def _attributes(self, attributes: Mapping[str, Value]) -> str:
        return f"[{self._named(attributes)}]" if attributes else ""

    def _named(self, bindings: Mapping[str, Binding]) -> str:
        return ", ".join(f"{key} = {self._binding(each)}" for key, each in bindings.items())

    def _binding(self, binding: Binding) -> str:
        if isinstance(binding, str):
            return binding
        if isinstance(binding, list):
            return f"({', '.join(map(self._binding, binding))})"
        kind, content = binding
        if isinstance(content, Stored):
            literal = self._stored(content)
        elif isinstance(content, Inline):
            literal = _nested([_spelt(each) for each in content.elements], kind.shape)
        else:
            parts = content.parts or [str(content.source)]
            literal = "".join(
                each if isinstance(each, str) else self._stored(each) for each in parts
            )
        return f"{self._type(kind)}({literal})"

    def _stored(self, blob: Stored) -> str:
        path = f'{self._type(Type("string"))}("{blob.file}")'
        offset = f"{self._type(Type('uint64'))}({self.offsets.get(blob, blob.offset)})"
        return f"BLOBFILE(path = {path}, offset = {offset})"

    def _type(self, kind: Type) -> str:
        if kind.source:
            return str(kind.source)
        if not kind.shape and self.style.has_bare_scalars:
            return kind.element
        sizes = ", ".join("?" if size == FLEXIBLE else str(size) for size in kind.shape)
        return f"tensor<{kind.element}, [{sizes}]>"


def _spelt(element: Element) -> str:
    if isinstance(element, str):
        return f'"{element}"'
    if isinstance(element, float) and isfinite(element):
        return re.sub(r"\.?0*p", "p", element.hex())
    return str(element).lower()


def _nested(items: Sequence[str], shape: Dims) -> str:
    for size in reversed(shape):
        items = [f"[{', '.join(items[at : at + size])}]" for at in range(0, len(items), size)]
    return items[0]
