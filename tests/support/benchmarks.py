"""Stand-ins for the tests of the benchmarks."""


def on_hopper(tasks, *_):
    """In place of `with_backends`, for a family whose op always takes the reference."""

    def served(job):
        return job._replace(backend=job.backend.replace("auto", "hopper"))

    return [task._replace(jobs=list(map(served, task.jobs))) for task in tasks]
