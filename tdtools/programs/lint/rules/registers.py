"""Rules about the registers that a task writes."""

from collections.abc import Iterator

from tdtools import wording
from tdtools.programs.descriptors.descriptor import Descriptor, depends_on
from tdtools.programs.lint.rule import Problem, rule
from tdtools.programs.operations.ports import (
    DRAM_LINE_BYTES,
    L2_LINE_BYTES,
    PORTS,
    dma_field,
    l2_field,
)
from tdtools.programs.program import Program, Task, descriptor_of

_PLACEMENT = ("base", "row_stride", "channel_stride", "depth_stride", "group_stride")
# The unit in bytes of each register, by the name of its unnamed bits.
_UNITS = {
    **{
        f"{dma_field(port, name)}.unnamed": DRAM_LINE_BYTES for port in PORTS for name in _PLACEMENT
    },
    **{f"{l2_field(port, name)}.unnamed": L2_LINE_BYTES for port in PORTS for name in _PLACEMENT},
    **{
        f"kernel_dma.coeff_{name}.unnamed[{core}]": DRAM_LINE_BYTES
        for name in ("base", "size")
        for core in range(16)
    },
    "kernel_dma.kernel_base.unnamed": DRAM_LINE_BYTES,
}


@rule("unknown-register", severity="warning", default=False)
def unknown_register(task: Task) -> Iterator[Problem]:
    """A task writes an address that the register map does not name.

    What goes wrong: Nothing need be wrong with the program, but tdtools can show such a register
    only as a word. It is for those who extend the maps, so it runs only when selected.

    Evidence: No real task seen from h13 on writes such an address. The ten of unknown use that
    every h13 task writes are reserved in its map, and do not count.

    Example: An h15 task writes 0x7000, which dump and diff show as unknown.0x7000.

    Fix: Name the register in a file of your own, and pass that with --schema.
    """
    if addresses := task.unknown_addresses:
        yield Problem(
            f"writes to {wording.count(len(addresses), 'unknown register')}:"
            f" {', '.join(map(hex, addresses))}. Name them in a --schema file.",
            data={"addresses": list(addresses)},
        )


@rule("zero-scale", severity="error", default=False)
def zero_scale(task: Task) -> Iterator[Problem]:
    """An ne task multiplies its result by 0.

    What goes wrong: Every value would be 0. Through h13 a task writes all its registers, so a
    scale that nobody set is 0.

    Evidence: No real ne task seen has a post_scale of 0.

    Example: A convolution for h13 is typed without ne.post_scale.

    Fix: Set ne.post_scale to 1.0.
    """
    if task.op.unit == "ne" and descriptor_of(task).get_float("ne.post_scale") == 0:
        message = "ne.post_scale is 0, so every result would be 0. Set it to 1.0."
        yield Problem(message, data={"field": "ne.post_scale"})


@rule("stray-bits", severity="error", scope="program", default=False)
def stray_bits(program: Program) -> Iterator[Problem]:
    """A base, stride or size has bits set outside its field.

    What goes wrong: These registers count 64-byte lines in DRAM and 16-byte lines in L2, so the
    engine presumably drops the rest and uses another address than was meant. Bits above a field
    count only on h13, since other chips may have more L2 than their maps say.

    On an engine: allbilly/ane reports that an M1 hung on an l2.src1_channel_stride of 0x9f.

    Evidence: No real task seen sets such a bit.

    Example: A row of 77 fp16 values is given a stride of 154 bytes, in place of 192.

    Fix: Round the value up to a whole line, and lay the data out to match.
    """
    for task in program.tasks:
        for name, bits in _unnamed_bits(descriptor_of(task)).items():
            unit = _UNITS[name]
            if bits % unit or program.target == "h13":
                register = name.replace(".unnamed", "")
                advice = f"a multiple of {unit}" if bits % unit else "less than 2 MiB"
                yield Problem(
                    f"{register} has the bits {bits:#x} set outside its field. Make it {advice}.",
                    data={"field": register, "bits": bits},
                    task=task.index,
                )


@depends_on(lambda value: value.name in _UNITS)
def _unnamed_bits(task: Descriptor) -> dict[str, int]:
    return {name: bits for name in _UNITS if (bits := task.get(name))}
