"""The views of `tdtools dump`.

A model has many tasks but few layouts, and most of its words repeat. So each view works out what
follows from a layout once, and caches the text of the words that it has met.
"""

from tdtools.render.dump.document import dump_json
from tdtools.render.dump.fields import fields_text
from tdtools.render.dump.packets import packets_text

__all__ = ["dump_json", "fields_text", "packets_text"]
