"""Functions that are cached by the fields that they read."""

import gc
import weakref

import pytest
from hypothesis import given
from hypothesis import strategies as st

import tdtools
from fixtures.build import relu
from tdtools.programs.descriptors.descriptor import depends_on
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


def test_it_cannot_read_what_it_has_not_declared():
    (task,) = descriptors({})
    cached = depends_on(["common.in_channels"])
    assert cached(lambda task: task.get("common.in_channels"))(task) == 8
    with pytest.raises(AssertionError, match=r"common\.out_channels"):
        cached(lambda task: task.get("common.out_channels"))(task)
    inner = depends_on(["common.out_channels"])(lambda task: task.get("common.out_channels"))
    assert inner(task) == 8
    with pytest.raises(AssertionError, match="does not declare"):
        cached(inner)(task)


def test_it_does_not_keep_the_file_in_memory():
    (task,) = descriptors({})
    cached = depends_on(["common.in_channels"])(lambda task: task.get("common.in_channels"))
    assert cached(task) == 8
    section = weakref.ref(task.section)
    del task
    gc.collect()
    assert section() is None
