"""The generated parts of the README and the manual. `docs/generate.py` puts them in place."""
