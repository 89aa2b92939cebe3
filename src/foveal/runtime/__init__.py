"""Host-side base of every op: checks, targets, back-end choice, launches and registration."""
