"""What can be done to any job."""

from latentsmith.errors import LatentsmithError
from latentsmith.ui.routing import Asked, Reply, action
from latentsmith.ui.studio import Studio


def stop(studio: Studio, asked: Asked) -> Reply:
    studio.jobs.named(asked.form.get("job", "")).stop()
    return {}


def kill(studio: Studio, asked: Asked) -> Reply:
    studio.jobs.named(asked.form.get("job", "")).kill()
    return {}


def dismiss(studio: Studio, asked: Asked) -> Reply:
    """Only its record goes, and not what it made."""
    if (job := studio.jobs.named(asked.form.get("job", ""))).is_live:
        raise LatentsmithError("That job has not ended. Stop it first.")
    studio.jobs.discard(job)
    return {"go": "/runs"} if job.spec.task == "train" else {}


ROUTES = [action("/jobs/stop", stop), action("/jobs/kill", kill), action("/jobs/dismiss", dismiss)]
