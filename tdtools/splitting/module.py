"""Splits the layers of a PyTorch module."""

from dataclasses import replace
from typing import Any

from tdtools.models.advice import Advice, Options, Usage, advise
from tdtools.models.pytorch import Layers, TorchLayer, with_pieces
from tdtools.models.split import Split, SplitLayer
from tdtools.models.survey import unsized_layer


def split_module(root: Any, options: Options, dry_run: bool) -> Split:
    """Return what was cut, with the new module unless this is a dry run."""
    found, path = Layers(root, options.profile), type(root).__name__
    names = {layer: [layer.name, f"{layer.name}.weight"] for layer in found.layers}
    notes = options.check_globs(
        {*(n for each in names.values() for n in each), *dict(found.unsized)}
    )
    advice = {each: _advice(each, options) for each in found.layers if options.chooses(names[each])}
    cuts = {layer.module: (each.pieces, type(layer.module)) for layer, each in advice.items()}
    layers = []
    for layer, each in advice.items():
        sharers = found.sharers(layer).items() if each.pieces else ()
        tied = next(
            (name for module, name in sharers if cuts.get(module) != cuts[layer.module]), None
        )
        if tied is not None and not options.copy_shared:
            obstacle = (
                f"it shares its weights with {tied or path}, which needs them whole, so they would"
                " no longer be tied; split with `copy_shared` to allow that"
            )
            advice[layer] = each = _advice(layer._replace(obstacle=obstacle), options)
        if each.verdict != "clear":
            pieces = tuple(f"{layer.name}.pieces.{n}" for n in range(len(each.pieces or ())))
            layers.append(
                SplitLayer(
                    **vars(each),
                    name=layer.name,
                    label=layer.name,
                    weight=names[layer][1],
                    path=path,
                    piece_names=pieces,
                    is_copied=bool(pieces) and tied is not None,
                )
            )
    unchecked = [
        unsized_layer(path, "", None, *each) for each in found.unsized if options.chooses(each[:1])
    ]
    sizes = {layer: each.pieces for layer, each in advice.items() if each.pieces}
    return Split.of(
        path,
        options,
        layers,
        list(advice.values()),
        unchecked=tuple(unchecked),
        notes=tuple(notes),
        model=None if dry_run else with_pieces(root, sizes, options.axis),
    )


def _advice(layer: TorchLayer, options: Options) -> Advice:
    """Return the advice for a layer. A convolution with groups is cut only between them."""
    obstacle, step = layer.obstacle, 1
    if layer.groups > 1:
        step = layer.shape.out_channels // layer.groups
        if options.axis == "in":
            obstacle = "it has groups, so it can only be cut along its outputs"
    usage = Usage(options.rows or 1, layer.is_convolution, "unconverted", step, obstacle)
    advice = advise(layer.shape, options, usage)
    if advice.reason and layer.groups > 1 and not obstacle:
        return replace(advice, reason="no cut between its groups clears the notch")
    return advice
