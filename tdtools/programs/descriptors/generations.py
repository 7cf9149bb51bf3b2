"""A generation: its register map, and the structs for whole tasks that follow from it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import cached_property, lru_cache
from typing import Any

from construct import Construct, GreedyRange, If, Struct, Terminated

from tdtools.programs.descriptors.packets import PACKET_FORMATS, Layout, PacketFormat
from tdtools.programs.registers.catalog import Catalog, Overlays, catalog
from tdtools.programs.registers.maps import RegisterMap


class Schema(RegisterMap):
    """A generation's register map and its Construct structs. `catalog` is where it comes from."""

    catalog: Catalog

    def others(self) -> Iterator[Schema]:
        """Yield the catalog's other generations, nearest first. Each is loaded when reached."""
        targets = list(self.catalog.targets)
        own = targets.index(self.target)
        for _, target in sorted(enumerate(targets), key=lambda pair: abs(pair[0] - own))[1:]:
            yield schema_in(self.catalog, target)

    @property
    def packets(self) -> PacketFormat:
        return PACKET_FORMATS[self.framing]

    @cached_property
    def task(self) -> Construct[Any, Any]:
        """The struct between a task's bytes and its `header` and `packets`."""
        *fixed, optional = self.header
        switch = self.values["header.dependency_enable"].word

        def key(word_name: str) -> str:
            return word_name.partition(".")[2]

        def is_extended(header: Any) -> bool:
            return bool(header[key(switch.name)].get("dependency_enable"))

        header = Struct(
            *(key(word.name) / word.register.struct for word in fixed),
            key(optional.name) / If(is_extended, optional.register.struct),
        )
        packets = GreedyRange(self.packets.struct)
        # Terminated, because GreedyRange drops a cut-off packet silently.
        return Struct("header" / header, "packets" / packets, Terminated)

    @cached_property
    def layout(self) -> Callable[[tuple[int, ...]], Layout]:
        """The function from (number of header words, head word, head word, ...) to a layout."""

        @lru_cache(1 << 14)
        def layout(key: tuple[int, ...]) -> Layout:
            heads = tuple(map(self.packets.read_head, key[1:]))
            size = key[0] + sum(1 + len(head.addresses) for head in heads)
            return Layout(self, key[0], heads, size, key[1:])

        return layout


def schema(target: str, overlays: Overlays = (), *, schema: Overlays = ()) -> Schema:
    """Return the schema of a target such as "h15", with a user's TOML files laid over it.

    They are the second argument, or the keyword `schema`, as in every other function.
    """
    known = checked_catalog(schema or overlays)
    return schema_in(known, known.resolve(target))


def all_schemas(overlays: Overlays = ()) -> list[Schema]:
    """Return the schema of every generation, oldest first."""
    known = checked_catalog(overlays)
    return [schema_in(known, target) for target in known.targets]


def checked_catalog(overlays: Overlays) -> Catalog:
    """Return the catalog with these overlays, all checked, even those that no file will need."""
    known = catalog(overlays)
    for target, file in known.targets.items():
        if file.by_user:
            schema_in(known, target)
    for _, target in known.amendments():
        schema_in(known, target)
    return known


@lru_cache(64)
def schema_in(known: Catalog, target: str) -> Schema:
    """Return the schema of one of a catalog's targets."""
    loaded = known.load(target, Schema)
    loaded.catalog = known
    return loaded
