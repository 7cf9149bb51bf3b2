"""Functions that are cached by the fields that they read."""

import gc
import sys
import weakref

from hypothesis import given
from hypothesis import strategies as st

import tdtools
from fixtures.build import relu
from tdtools import testing
from tdtools.programs.descriptors.descriptor import Descriptor, depends_on
from tdtools.programs.lint.rules import builtin_rules
from tdtools.programs.program import descriptor_of

CHOICES = {
    "common.in_channels": st.sampled_from([0, 8, 0x108, 0x10008]),
    "ne.op_mode": st.sampled_from(["conv", "bypass"]),
    "ne.nonlinear_mode": st.sampled_from(["none", "relu", "lut"]),
    "tile_dma_dst.dst_base": st.sampled_from([0, 64, 0xFFFFFFC0]),
}


def descriptors(*changes):
    data = tdtools.build_file("h15", [relu("h15", 8) | each for each in changes])
    return [descriptor_of(task) for task in tdtools.load(data).tasks]


@given(st.lists(st.fixed_dictionaries({}, optional=CHOICES), min_size=1, max_size=8))
def test_it_gives_what_the_plain_function_does(changes):
    def read(task):
        # Some fields are first asked for in a later task, and some only now and then.
        names = CHOICES if task.label("ne.op_mode") == "conv" else ["common.in_channels"]
        return [(task.get(name), task.label(name)) for name in names]

    tasks, cached = descriptors(*changes), depends_on(CHOICES)(read)
    assert list(map(cached, tasks * 2)) == list(map(read, tasks * 2))


def parts(result):
    """An operation works its parts out only when they are asked for."""
    lazy = ("arithmetic", "ports", "kernel", "misfits")
    return repr([getattr(result, name) for name in lazy] if hasattr(result, "misfits") else result)


@given(
    testing.tasks() | testing.valid_programs().map(lambda program: program.tasks[-1]), st.randoms()
)
def test_each_function_declares_all_that_it_reads(task, random):
    assert task.op.unknown is not None and builtin_rules()  # these import the last of them
    modules = [
        module for name, module in sys.modules.items() if name.startswith("tdtools.programs")
    ]
    cached = {
        each
        for module in modules
        for each in vars(module).values()
        if "depends_on" in getattr(getattr(each, "__code__", None), "co_qualname", "")
        and hasattr(each, "__wrapped__")
    }
    layout = descriptor_of(task).layout
    noise = random.getrandbits(32 * layout.size) & random.getrandbits(32 * layout.size)
    assert len(cached) > 10
    for each in (descriptor_of(task), Descriptor.from_bits(layout, noise)):
        for function in cached:
            assert parts(function(each)) == parts(function.__wrapped__(each)), function.__name__


def test_it_does_not_keep_the_file_in_memory():
    (task,) = descriptors({})
    cached = depends_on(["common.in_channels"])(lambda task: task.get("common.in_channels"))
    assert cached(task) == 8
    section = weakref.ref(task.section)
    del task
    gc.collect()
    assert section() is None
