"""The command line's benchmarks and reports. None of it is public API, apart from the JSON."""
