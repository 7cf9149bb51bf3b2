"""Turns a finished draft into a register map, or names the entry that prevents it."""

from typing import TypeVar

from tdtools.errors import BuildError, SchemaError
from tdtools.registers.fields import HEADER, WORD_BYTES, Field, Register
from tdtools.registers.inheritance import BlockDraft, Draft
from tdtools.registers.maps import Block, RegisterMap
from tdtools.registers.syntax import Table, parse_bits

Map = TypeVar("Map", bound=RegisterMap)

_FRAMING_FIELDS = {
    "linked": ("task_id", "dependency_enable", "next_size", "next_pointer"),
    "packed": ("task_id", "dependency_enable", "task_size"),
}
_ADDRESS_LIMIT = {"linked": 1 << 26, "packed": WORD_BYTES << 15}
_LANE_FIELDS = ("coeff_enable", "coeff_base", "coeff_size")
_FLOAT_BITS = {"fp16": 16, "fp32": 32}


def build_map(target: str, draft: Draft, map_class: type[Map]) -> Map:
    """Return the map that a draft describes. Raises SchemaError if it is not consistent."""
    settings = draft.settings
    blocks = {name: _block(name, block) for name, block in draft.blocks.items()}
    registers = [
        _register(blocks[block_name], name, block)
        for block_name, block in draft.blocks.items()
        for name in block.registers
    ]
    registers.sort(key=lambda register: (register.block != HEADER, register.address))
    result = map_class(
        target=target,
        subtype=settings["subtype"],
        chips=tuple(settings.get("chips", ())),
        framing=settings["framing"],
        header_words=settings["header_words"],
        procedure_commands=settings.get("procedure_commands", True),
        td_version=settings.get("td_version"),
        blocks=blocks,
        registers={register.full_name: register for register in registers},
    )
    _check_addresses(result)
    _check_aliases(result)
    _check_header(result)
    _check_lanes(result)
    return result


def _block(name: str, draft: BlockDraft) -> Block:
    if "base" not in draft.settings:
        raise SchemaError(f'{name}: a new block needs "base"')
    settings = draft.settings
    reserved = tuple(settings.get("reserved", ()))
    return Block(name, settings["base"], settings.get("object_offset"), reserved)


def _register(block: Block, name: str, draft: BlockDraft) -> Register:
    where = f"{block.name}.{name}"
    fields = [_field(k, e, block.name) for k, e in draft.fields.items() if e["register"] == name]
    fields.sort(key=lambda field: field.lsb)
    for position, field in enumerate(fields):
        for other in fields[:position]:
            if field.mask & other.mask:
                raise SchemaError(f"{where}: fields {other.name} and {field.name} overlap")
    placement = _known(draft.registers[name])
    return Register(block.name, name, block.base + placement.pop("at"), tuple(fields), **placement)


def _field(name: str, entry: Table, block: str) -> Field:
    settings = _known(entry)
    del settings["register"]
    if settings.get("scale", 1) > 1:
        settings.setdefault("unit", "bytes")
    settings["aliases"] = tuple(settings.get("aliases", ()))
    field = Field(name, parse_bits(settings.pop("bits")), **settings)
    if _FLOAT_BITS.get(field.unit, field.width) != field.width or (
        field.unit in _FLOAT_BITS and field.scale > 1
    ):
        wanted = f"{_FLOAT_BITS[field.unit]} bits and no scale"
        raise SchemaError(f"{block}.{name}: the unit {field.unit} needs {wanted}")
    for value in (*field.enum.values(), field.default or 0):
        try:
            field.number(value)
        except BuildError as error:
            raise SchemaError(f"{block}.{name}: its default or enum: {error}") from None
    return field


def _known(entry: Table) -> Table:
    """Return an entry without the defaults that a child has taken back."""
    unknown = [key for key in ("default", "default_word") if entry.get(key) == "unknown"]
    return {key: value for key, value in entry.items() if key not in unknown}


def _check_addresses(result: RegisterMap) -> None:
    owners: dict[tuple[bool, int], str] = {}
    for word in result.words:
        owner = owners.setdefault((word.in_header, word.address), word.name)
        if owner != word.name:
            raise SchemaError(f"{word.name}: shares the address {word.address:#x} with {owner}")
        if word.address >= _ADDRESS_LIMIT[result.framing]:
            raise SchemaError(f"{word.name}: no packet can reach the address {word.address:#x}")


def _check_aliases(result: RegisterMap) -> None:
    taken = set(result.values)
    for value in result.values.values():
        for alias in value.aliases:
            if alias in taken:
                raise SchemaError(f"{value.name}: its alias {alias} is taken")
            taken.add(alias)


def _check_header(result: RegisterMap) -> None:
    count = result.header_words
    if [word.address // WORD_BYTES for word in result.header] != list(range(count + 1)):
        raise SchemaError(
            f"{HEADER}: needs a register for each of its {count} words and the optional one after"
            f" them, from 0x0 to {count * WORD_BYTES:#x}, and no others"
        )
    for name in _FRAMING_FIELDS[result.framing]:
        value = result.values.get(f"{HEADER}.{name}")
        if value is None or result.header_position(name) == count or value.field.signed:
            raise SchemaError(
                f"{HEADER}.{name}: {result.framing} framing needs it, unsigned, in a fixed word"
            )


def _check_lanes(result: RegisterMap) -> None:
    lanes = [result.values.get(f"kernel_dma.{name}[0]") for name in _LANE_FIELDS]
    counts = {value.word.register.count if value else 0 for value in lanes}
    if len(counts) > 1 or 0 in counts:
        raise SchemaError(f"kernel_dma: needs {', '.join(_LANE_FIELDS)} as arrays of one length")
