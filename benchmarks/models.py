"""Generated h15 models: a decoder block of 20 tasks, repeated with other ids and addresses."""

import random
import struct
from functools import cache

import tdtools
from fixtures.build import dense, relu, write_container
from tdtools.programs.containers.image import StreamPlan

GIB = 1 << 30

# Llama 3.2 1B's projections, as (in, out) channels, between tasks without weights (None, channels).
UP = (2048, 8192)
BLOCK = [
    *[(None, 2048), (None, 1), (None, 2048)],
    *[(2048, 2048), (2048, 512), (2048, 512)],
    *[(None, 512), (None, 64), (None, 32), (None, 64)],
    *[(2048, 2048), (None, 2048), (None, 1), (None, 2048)],
    *[UP, (None, 8192), UP, (None, 8192), (8192, 2048), (None, 2048)],
]

# So that a task has as many packets and words as a real one.
ALSO_WRITTEN = [
    "common.info_task_id",
    "common.ocg_size",
    "common.tile_height",
    "l2.src1_type",
    "l2.src1_channel_stride",
    "l2.src1_row_stride",
    "l2.src1_depth_stride",
    "l2.result_type",
    "l2.result_base",
    "ne.post_scale",
    "tile_dma_src.src1_user_tag",
    "tile_dma_src.src1_cache_hint_reuse",
    "tile_dma_src.src1_base",
    "tile_dma_src.src1_base.slot",
    "tile_dma_src.src1_format_mode",
    "tile_dma_dst.dst_user_tag",
    "tile_dma_dst.dst_base",
    "tile_dma_dst.dst_base.slot",
    "tile_dma_dst.dst_format_mode",
]


def repeated(count):
    return [BLOCK[index % len(BLOCK)] for index in range(count)]


def alike(count):
    return [UP] * count


def edited(layers):
    """Return the layers with 1% of them changed, inserted or removed."""
    rng, result = random.Random(0), list(layers)
    for index in sorted(rng.sample(range(len(layers)), len(layers) // 100), reverse=True):
        in_channels, out_channels = result[index]
        changed, inserted = [(in_channels, out_channels + 16)], [(None, 77), result[index]]
        result[index : index + 1] = rng.choice([changed, inserted, []])
    return result


def split(layers):
    """Return the layers with one in each block cut in three."""
    pieces = [(2048, 2816), (2048, 2816), (2048, 2560)]
    at = BLOCK.index(UP)
    return [
        piece
        for index, layer in enumerate(layers)
        for piece in (pieces if index % len(BLOCK) == at else [layer])
    ]


def write(path, layers, weight_bytes=GIB, distinct_from=None, tensors=()):
    """Write a model. With `distinct_from`, each task has a stride that no other has."""
    tasks, address = [], 0
    for index, layer in enumerate(layers):
        template, offsets = _template(*layer)
        task = bytearray(template)
        size = 2 * (layer[0] or 0) * layer[1]
        # The layers need more than the section has, so addresses start over, a line further on.
        address = address if address + size <= GIB else index * 64
        for name, offset in offsets:
            if name == "kernel_base":
                struct.pack_into("<I", task, offset, address)
            elif name == "task_id":
                struct.pack_into("<H", task, offset, index & 0xFFFF)
            elif name == "tag":
                task[offset + 2] = index & 0xFF
            elif distinct_from is not None:
                struct.pack_into("<I", task, offset, (distinct_from + index) * 64)
        address += size
        tasks.append(bytes(task))
    streams = [StreamPlan("main", tasks)]
    head = write_container(
        tdtools.schema("h15"), streams, tensors, weight_bytes, weights_follow=True
    )
    with path.open("wb") as file:
        file.write(head)
        file.truncate(len(head) + weight_bytes)  # sparse
    return path


@cache
def _template(in_channels, out_channels):
    """Return a task's bytes, and the offsets of what differs between its copies."""
    values = dense("h15", in_channels, out_channels) if in_channels else relu("h15", out_channels)
    values |= dict.fromkeys([*ALSO_WRITTEN, "tile_dma_src.src1_row_stride"], 0)
    (task,) = tdtools.load(tdtools.build_file("h15", [values])).tasks
    kinds = {
        "kernel_base": "kernel_base",
        "task_info": "task_id",
        "coeff_config": "tag",
        "dst_config": "tag",
    }
    offsets = [("task_id", 0)]
    for write in task.writes:
        word = tdtools.schema("h15").word_at(write.address)
        if word.name == "tile_dma_src.src1_row_stride":
            offsets.append(("stride", write.offset))
        elif word.register.name in kinds:
            offsets.append((kinds[word.register.name], write.offset))
    return task.raw, offsets
