"""Caches: where each request's keys are."""
