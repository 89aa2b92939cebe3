"""Caches: their formats, and where each request's keys are."""
