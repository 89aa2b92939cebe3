"""Foveal inside other libraries. Each integration needs its library, and is imported by name."""
