"""One task, run at once on real arrays and numbers."""

from oddconv.dispatch.options import Team
from oddconv.kernels.cpu.compiler.native import Variant
from oddconv.kernels.cpu.runtime.executor import Executor
from oddconv.kernels.cpu.runtime.plan import Fields, Plan, Task


class Launch:
    """A plan of one launch, for a kernel that records none of its own."""

    def __init__(self, task: Task, v: Variant, job: Fields, scratch: Fields | None = None) -> None:
        plan = Plan()
        plan.launch(task, v, job, tasks=plan.argument("tasks"), work=plan.argument("work"), scratch=scratch)
        self._executor = Executor(plan)

    def run(self, team: Team, *, tasks: int, work: int) -> None:
        self._executor(team, tasks=tasks, work=min(work, 2**62))
