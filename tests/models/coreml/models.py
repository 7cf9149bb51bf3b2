"""Packages for the tests, made by coremltools, with random weights."""

import coremltools as ct
import numpy as np
from coremltools.converters.mil import Builder as mb  # noqa: N813
from coremltools.converters.mil.mil import types

IOS16, IOS18 = ct.target.iOS16, ct.target.iOS18


def noise(*shape, scale=1.0, seed=0):
    values = np.random.default_rng([seed, *shape]).random(shape, np.float32)
    return ((values - 0.5) * 2 * scale).astype(np.float16)


def integers(kind, *shape):
    dtype = types.string_to_builtin(kind)
    limits = types.type_mapping.builtin_to_range(dtype)
    native = types.nptype_from_builtin(dtype)
    values = np.random.default_rng(shape).integers(limits.low, limits.high + 1, shape, np.int16)
    return values.astype(native)


def tensor(*shape):
    return mb.TensorSpec(shape, types.fp16)


def convert(program, target=IOS18, **options):
    """With no optimisation, so that the package holds the very operations that a test wrote."""
    return ct.convert(
        program,
        minimum_deployment_target=target,
        pass_pipeline=ct.PassPipeline.EMPTY,
        compute_precision=ct.precision.FLOAT32,  # that is, add no casts
        skip_model_load=True,
        **options,
    )


def build(path, body, *inputs, target=IOS18):
    convert(mb.program(list(inputs), opset_version=target)(body), target).save(str(path))
    return path


def merge(path, **functions):
    """One package of several functions, which share equal weights."""
    descriptor = ct.utils.MultiFunctionDescriptor()
    for name, package in functions.items():
        descriptor.add_function(str(package), "main", name)
    descriptor.default_function_name = next(iter(functions))
    ct.utils.save_multifunction(descriptor, str(path))
    return path


def _blocks(shape, sizes):
    """How many blocks of these sizes lie along the first axes. None is the whole axis."""
    counts = [length // (size or length) for length, size in zip(shape, sizes, strict=False)]
    return (*counts, *[1] * (len(shape) - len(counts)))


def fp16(*shape, seed=0):
    return noise(*shape, scale=0.03, seed=seed)


def palette(bits, *shape, group=(8,), vector=1):
    return mb.constexpr_lut_to_dense(
        indices=integers(f"uint{bits}", shape[0] // vector, *shape[1:]),
        lut=fp16(*_blocks(shape, group), 1 << bits, vector),
        vector_axis=0 if vector > 1 else None,
    )


def blockwise(kind, *shape, block=(1, 32), has_offset=False):
    blocks = _blocks(shape, block)
    return mb.constexpr_blockwise_shift_scale(
        data=integers(kind, *shape),
        scale=noise(*blocks, scale=0.002),
        offset=integers(kind, *blocks) if has_offset else None,
    )


def scaled_palette(*shape):
    """A palette, then a scale for each output channel."""
    scale = noise(*_blocks(shape, (1,)))
    return mb.constexpr_blockwise_shift_scale(data=palette(4, *shape, group=()), scale=scale)


def quantised_palette(*shape):
    """The palette's own entries are quantised."""
    groups = _blocks(shape, (4,))
    lut = mb.constexpr_blockwise_shift_scale(
        data=integers("int8", *groups, 16, 1), scale=noise(*groups, 1, 1, scale=0.002)
    )
    return mb.constexpr_lut_to_dense(indices=integers("uint4", *shape), lut=lut)


def ios16_affine(*shape, axis=0):
    return mb.constexpr_affine_dequantize(
        quantized_data=integers("int8", *shape),
        zero_point=integers("int8", shape[axis]),
        scale=noise(shape[axis], scale=0.002),
        axis=axis,
    )


def ios16_palette(bits, *shape):
    indices = integers("uint8", -(-int(np.prod(shape)) * bits // 8))
    lut = fp16(1 << bits)
    return mb.constexpr_lut_to_dense(indices=indices, lut=lut, shape=np.array(shape, np.uint32))


def decoder(path, tokens, width=2048, inner=8192, keys=512, layers=2, context=8):
    """As ANEMLL lays a decoder out: 1x1 convolutions, and a key-value cache that is a state."""
    heads = keys // 64

    def project(x, channels, name, seed):
        weight = fp16(channels, x.shape[1], 1, 1, seed=seed)
        return mb.conv(x=x, weight=weight, name=name)

    def attend(q, k, v, cache):
        old = mb.slice_by_size(
            x=mb.read_state(input=cache), begin=[0, 0, 0, tokens], size=[-1, -1, -1, -1]
        )
        both = mb.concat(values=[old, mb.concat(values=[k, v], axis=0)], axis=3)
        both = mb.coreml_update_state(state=cache, value=both)
        k, v = mb.split(x=mb.reshape(x=both, shape=[2, heads, 64, context]), num_splits=2, axis=0)
        q = mb.reshape(x=q, shape=[-1, heads, 64, tokens])
        scores = mb.softmax(x=mb.matmul(x=k, y=q, transpose_x=True), axis=2)
        return mb.reshape(x=mb.matmul(x=v, y=scores), shape=[1, width, 1, tokens])

    def body(x, cache0, cache1):
        for n, cache in enumerate([cache0, cache1][:layers]):
            q = project(x, width, f"layers_{n}_q_proj", n)
            k = project(x, keys, f"layers_{n}_k_proj", n)
            v = project(x, keys, f"layers_{n}_v_proj", n + 10)
            x = mb.add(x=x, y=project(attend(q, k, v, cache), width, f"layers_{n}_o_proj", n + 10))
            gate = mb.silu(x=project(x, inner, f"layers_{n}_gate_proj", n))
            hidden = mb.mul(x=gate, y=project(x, inner, f"layers_{n}_up_proj", n + 10))
            x = mb.add(x=x, y=project(hidden, width, f"layers_{n}_down_proj", n), name=f"out{n}")
        return x

    caches = [mb.StateTensorSpec((2, keys, 1, context), types.fp16) for _ in range(2)]
    return build(path, body, tensor(1, width, 1, tokens), *caches)
