"""The back ends: a folder each, beside the device code that they have in `common`."""
