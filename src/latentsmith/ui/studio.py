"""What every screen is given: the workspace, its jobs, and what is known of the machine."""

from typing import Any

from latentsmith.errors import LatentsmithError
from latentsmith.ui.jobs import Job, Jobs, JobSpec, queue_of
from latentsmith.ui.workspace import Workspace

TORCH_SECONDS = 120  # For a job that does little more than import it, from a slow disk.


class Studio:
    def __init__(self, workspace: Workspace) -> None:
        self.workspace, self.jobs = workspace, Jobs(workspace)

    def ask(self, task: str, title: str, subject: object = "", stamp: str = "", **keywords: Any) -> Job:
        """Start a job at once that only finds something out, in place of an earlier one that did."""
        spec = JobSpec(
            task=task, title=title, subject=str(subject), stamp=stamp, keywords=keywords, workspace=self.workspace
        )
        return self.jobs.submit(spec, replaces=True)

    def start(
        self, task: str, title: str, subject: object, keywords: dict[str, Any], is_queued: bool = True, stamp: str = ""
    ) -> Job:
        """One that `is_queued` waits until it has its device to itself."""
        spec = JobSpec(
            task=task, title=title, subject=str(subject), stamp=stamp, keywords=keywords, workspace=self.workspace
        )
        if is_queued:
            spec.default_device = self.default_device()
            spec.queue = queue_of(keywords.get("device"), spec.default_device)
        return self.jobs.submit(spec)

    def describe_machine(self) -> Job:
        return self.ask("describe", "Looking at this machine")

    def machine(self) -> dict[str, Any]:
        """As it is now, so it waits for the job that looks. The folder may have been on another machine before."""
        if not (job := self.jobs.latest("describe")) or job.state in ("stopped", "killed"):
            job = self.describe_machine()
        return dict(job.wait(TORCH_SECONDS))

    def default_device(self) -> str:
        return str(next(each["id"] for each in self.machine()["devices"] if each["usable"]))

    def refuse_if_busy(self, task: str, subject: object, words: str) -> None:
        if any(job.is_live for job in self.jobs.all(task, subject)):
            raise LatentsmithError(words)
